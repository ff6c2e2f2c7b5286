/* Finds a usable file for each pack, and reports missing or damaged packs on stderr.
   Like the dynamic linker, it has at most one file open at a time. */
#include "joiner.h"

/* A pack's name is libpack-LIBRARY-GROUP[-partN].MARK.so.1, with 12 digits for the library. */
#define NAME_PREFIX "libpack-"
#define GROUP_START (sizeof NAME_PREFIX "0123456789ab-" - 1)

/* How closely a file's name matches that of a missing pack. The closest match is reported. */
enum likeness { UNRELATED, SAME_GROUP, SAME_PART, SAME_LIBRARY, SAME_NAME };

/* An address in memory, and the loaded file that it lies in. */
struct location {
    const void *pointer;
    const char *path;
    long address; /* in the file's own address space */
};

static bool is_in_segment(const Elf64_Phdr *segment, unsigned long address) {
    return segment->p_type == PT_LOAD && address - segment->p_vaddr < segment->p_filesz;
}

static int locate_in(struct dl_phdr_info *library, size_t size, void *sought) {
    struct location *location = sought;
    long address = (long)location->pointer - library->dlpi_addr;
    for (int number = 0; number < library->dlpi_phnum; number++) {
        if (is_in_segment(library->dlpi_phdr + number, address)) {
            location->path = library->dlpi_name;
            location->address = address;
            return true;
        }
    }
    return false;
}

static struct location locate(const void *pointer) {
    struct location location = {pointer, "", 0};
    LIBC.dl_iterate_phdr(locate_in, &location);
    return location;
}

static bool read_exactly(int file, void *to, long size, long offset) {
    return LIBC.pread(file, to, size, offset) == size;
}

/* Returns the offset in an ELF file of what is loaded at `address`, or -1. */
static long offset_of(int file, long address) {
    Elf64_Ehdr header;
    Elf64_Phdr segment;
    if (!read_exactly(file, &header, sizeof header, 0))
        return -1;
    for (int number = 0; number < header.e_phnum; number++) {
        if (!read_exactly(file, &segment, sizeof segment, header.e_phoff + number * sizeof segment))
            return -1;
        if (is_in_segment(&segment, address))
            return segment.p_offset + (address - segment.p_vaddr);
    }
    return -1;
}

/* Returns whether the pack's mark follows its data in the file. It reads the file and not the
   mapping, since touching a mapped page past the end of a truncated file would crash. */
static bool has_mark(int file, const struct pack *pack, long offset) {
    char mark[sizeof pack->mark];
    if (offset < 0 || !read_exactly(file, mark, sizeof mark, offset + pack->size))
        return false;
    return LIBC.memcmp(mark, pack->mark, sizeof mark) == 0;
}

/* Opens the file that was found for a pack. Returns -1 if it has since vanished or changed. */
int open_pack(const struct pack *pack) {
    int file = pack->path ? LIBC.open(pack->path, O_RDONLY | O_CLOEXEC) : -1;
    if (file < 0 || has_mark(file, pack, pack->offset))
        return file;
    LIBC.close(file);
    return -1;
}

/* Notes the file that a pack is read from, or that a message about the pack will name. */
static void set_path(struct pack *pack, const char *path, enum likeness likeness) {
    LIBC.free(pack->path);
    if (LIBC.asprintf(&pack->path, "%s", path) < 0)
        pack->path = NULL;
    pack->likeness = likeness;
}

/* Maps a pack's data, as the dynamic linker would have. Returns null if that fails. */
static const char *map_data(int file, const struct pack *pack) {
    char *start = LIBC.mmap(NULL, pack->offset + pack->size, PROT_READ, MAP_PRIVATE, file, 0);
    return start == MAP_FAILED ? NULL : start + pack->offset;
}

/* Uses the file at `path` for a pack, or sets the pack's fault. `linked` is the file's data if
   the dynamic linker has mapped it. */
static void try_file(struct pack *pack, const char *path, long address, const char *linked) {
    set_path(pack, path, SAME_NAME);
    int file = LIBC.open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) {
        pack->fault = "it cannot be opened";
        return;
    }
    pack->offset = offset_of(file, address);
    if (has_mark(file, pack, pack->offset)) {
        pack->data = linked ? linked : map_data(file, pack);
        pack->fault = pack->data ? NULL : "it cannot be mapped into memory";
    } else {
        pack->fault = "it is cut short, damaged or from another build";
    }
    LIBC.close(file);
}

/* Returns the path of a file in the packs' folder below `folder`, to be freed, or null. */
static char *path_below(const struct folder *folder, const char *name) {
    char *path;
    if (LIBC.asprintf(&path, "%s%s/packs/%s", folder->name, AT(table.top_folder), name) < 0)
        return NULL;
    return path;
}

static void seek_pack(struct pack *pack, const struct folder *folders) {
    for (const struct folder *folder = folders; folder && !pack->data; folder = folder->next) {
        char *path = path_below(folder, AT(pack->name));
        if (path && LIBC.access(path, F_OK) == 0)
            try_file(pack, path, table.data_address, NULL);
        LIBC.free(path);
    }
}

/* Returns whether a file has the name of a pack of this group, for any library and build. */
static bool is_of_group(const char *name, const char *group) {
    if (!starts_with(name, NAME_PREFIX) || LIBC.strlen(name) < GROUP_START)
        return false;
    if (!starts_with(name + GROUP_START, group))
        return false;
    const char *rest = name + GROUP_START + LIBC.strlen(group);
    return starts_with(rest, ".") || starts_with(rest, "-part");
}

static bool is_of_any_group(const char *name) {
    for (distance *group = (distance *)AT(table.groups); *group; group++) {
        if (is_of_group(name, AT(*group)))
            return true;
    }
    return false;
}

static enum likeness likeness_of(const char *name, const struct pack *pack) {
    const char *wanted = AT(pack->name);
    long part_length = LIBC.strcspn(wanted + GROUP_START, ".") + 1;
    if (!is_of_group(name, AT(pack->group)))
        return UNRELATED;
    if (LIBC.strncmp(name + GROUP_START, wanted + GROUP_START, part_length) != 0)
        return SAME_GROUP;
    if (LIBC.strncmp(name, wanted, GROUP_START) != 0)
        return SAME_PART;
    return SAME_LIBRARY;
}

/* Records the installed file `name` with each missing pack that it resembles. An add-on brings all
   the packs of its group, so such a pack should be there too, and will be reported. */
static void note_installed(const char *name, const char *path) {
    for (struct pack *pack = PACKS + 1; pack < PACKS_END; pack++) {
        enum likeness likeness = likeness_of(name, pack);
        if (!pack->data && likeness > pack->likeness)
            set_path(pack, path, likeness);
    }
}

/* Notes each file in the packs' folder below `folder`. Returns whether any is from an add-on. */
static bool survey(const struct folder *folder) {
    char *folder_path = path_below(folder, "");
    DIR *files = folder_path ? LIBC.opendir(folder_path) : NULL;
    LIBC.free(folder_path);
    if (!files)
        return false;
    bool has_addon = false;
    for (struct dirent *file = LIBC.readdir(files); file; file = LIBC.readdir(files)) {
        if (!is_of_any_group(file->d_name))
            continue;
        has_addon = true;
        char *path = path_below(folder, file->d_name);
        note_installed(file->d_name, path ? path : file->d_name);
        LIBC.free(path);
    }
    LIBC.closedir(files);
    return has_addon;
}

/* Searches for the packs that have no data yet. Returns whether any add-on is installed. */
static bool search(struct folder *sys_path) {
    struct folder *folders = list_folders(locate(&table).path, sys_path);
    bool has_addon = false;
    for (struct pack *pack = PACKS + 1; pack < PACKS_END; pack++)
        seek_pack(pack, folders);
    for (struct folder *folder = folders; folder; folder = folder->next)
        has_addon |= survey(folder);
    for (struct pack *pack = PACKS + 1; pack < PACKS_END; pack++) {
        if (pack->likeness == SAME_NAME) {
            has_addon = true;
            note_installed(AT(pack->name), AT(pack->name));
        }
    }
    free_folders(folders);
    return has_addon;
}

/* Prints why a pack is missing or unusable although its add-on is installed. */
static void report(const struct pack *pack) {
    const char *name = AT(pack->name);
    const char *path = pack->path ? pack->path : name;
    const char *cure = AT(pack->cure);
    if (pack->likeness == SAME_NAME)
        LIBC.dprintf(2, "wheelslim: GPU code in %s is not used: %s. %s\n", path, pack->fault, cure);
    else if (pack->likeness == SAME_GROUP)
        LIBC.dprintf(2, "wheelslim: GPU code is missing: a part of an add-on, with %s, "
                        "is not installed. %s\n", name, cure);
    else
        LIBC.dprintf(2, "wheelslim: GPU code is missing: the add-on with %s is from another "
                        "build, or has lost %s. %s\n", path, name, cure);
}

static bool has_gpu(void) {
    for (distance *node = (distance *)AT(table.gpu_nodes); *node; node++) {
        if (LIBC.access(AT(*node), F_OK) == 0)
            return true;
    }
    return false;
}

/* Prints a line about add-ons that may have been left out by choice, once for each package. */
static void advise(distance advice, const struct history *earlier) {
    const char *quiet = LIBC.getenv("WHEELSLIM_QUIET");
    bool is_quiet = quiet && quiet[0] && quiet[0] != '0';
    if (is_quiet || earlier->has_advised)
        return;
    table.history.has_advised = true;
    LIBC.dprintf(2, "%s\n", AT(advice));
}

/* Sets `data` for each pack that is installed. `earlier` sums up the process's other joiners. */
void find_packs(const struct history *earlier) {
    bool has_all = true;
    PACKS[0].data = PACKS[0].linked;
    for (struct pack *pack = PACKS + 1; pack < PACKS_END; pack++) {
        if (pack->linked) {
            struct location location = locate(pack->linked);
            try_file(pack, location.path, location.address, pack->linked);
        }
        if (!pack->data)
            has_all = false;
    }
    if (has_all)
        return;

    table.history.sys_path = read_sys_path();
    struct folder *sys_path = table.history.sys_path ? table.history.sys_path : earlier->sys_path;
    bool has_addon = search(sys_path);
    bool lacks_default = false;
    for (struct pack *pack = PACKS + 1; pack < PACKS_END; pack++) {
        if (pack->data)
            continue;
        if (pack->likeness != UNRELATED)
            report(pack);
        else if (pack->is_default)
            lacks_default = true;
    }

    bool is_in_python = PYTHON.PySys_GetObject != NULL;
    if (lacks_default && !sys_path && (is_in_python || has_gpu()))
        advise(table.no_sys_path_advice, earlier);
    else if (!has_addon && has_gpu())
        advise(table.no_addon_advice, earlier);
}

/* Frees the mappings and the paths that `find_packs` allocated. */
void release_packs(void) {
    for (struct pack *pack = PACKS + 1; pack < PACKS_END; pack++) {
        if (pack->data && pack->data != pack->linked)
            LIBC.munmap((char *)pack->data - pack->offset, pack->offset + pack->size);
        LIBC.free(pack->path);
    }
}
