/* Lays out a library's containers of device code from the packs that are installed.
   build.sh compiles this, and writer.py wraps the result in a library and fills `table`. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The loader fills the pointers. A number that locates something is its distance from `table`. */
struct pack {
    const char *data, *stand_in, *path; /* pack 0 is the data in the joiner itself */
    long size, name, stem_size, offset, file, is_usable;
    char mark[16]; /* the build's hash, which also follows the data */
};
struct run { long pack, source, size, alignment, weight, entry; char *placed; };
struct container { long start, may_shift, counter, first_run, end_run; };
#define LIBC(name) __typeof__(name) *name
extern __attribute__((visibility("hidden"))) struct {
    LIBC(access); LIBC(close); LIBC(closedir); LIBC(dl_iterate_phdr); LIBC(dprintf); LIBC(getenv);
    LIBC(getpagesize); LIBC(memcpy); LIBC(mmap); LIBC(mprotect); LIBC(open); LIBC(opendir);
    LIBC(pread); LIBC(readdir); LIBC(snprintf); LIBC(strncmp); LIBC(strrchr);
    char *has_advised; /* shared by the joiners of a package */
    long packs, pack_count, runs, containers, container_count;
    long room, room_size, smallest_mapped, advice, nodes;
} table;
#define AT(distance) ((char *)((long)&table + (distance)))
#define PACKS ((struct pack *)AT(table.packs))
#define RUNS ((struct run *)AT(table.runs))
#define CONTAINERS ((struct container *)AT(table.containers))
#define REFUSE(name, why) table.dprintf(2, "wheelslim: GPU code in %s is not used: %s\n", name, why)

/* Starts a fatbin so that its largest run lies where it does with every pack, and can be mapped.
   glibc calls this while it relocates the host, when libc may not be ready for use. */
__attribute__((section(".start_of"))) char *start_of(unsigned number) {
    struct container *container = CONTAINERS + number;
    long absent = 0, largest = 0, shift = 0;
    for (struct run *run = RUNS + container->first_run; run < RUNS + container->end_run; run++)
        if (!PACKS[run->pack].data) absent += run->size;
        else if (run->size > largest) largest = run->size, shift = absent;
    if (container->may_shift) container->start += shift, container->may_shift = 0;
    return AT(container->start);
}

static int find_file(struct dl_phdr_info *library, size_t size, void *sought) {
    struct pack *pack = sought;
    for (int n = 0; n < library->dlpi_phnum; n++) {
        const Elf64_Phdr *segment = library->dlpi_phdr + n;
        size_t inside = (size_t)pack->data - library->dlpi_addr - segment->p_vaddr;
        if (segment->p_type == PT_LOAD && inside < segment->p_filesz)
            return pack->path = library->dlpi_name, pack->offset = segment->p_offset + inside, 1;
    }
    return 0;
}

/* The mark is read from the file, since touching a page past its end would be fatal. */
static void open_pack(struct pack *pack) {
    char mark[sizeof pack->mark];
    if (!pack->data || !table.dl_iterate_phdr(find_file, pack))
        REFUSE(AT(pack->name), "it is from another build");
    else if ((pack->file = table.open(pack->path, O_RDONLY | O_CLOEXEC)) < 0)
        REFUSE(pack->path, "it cannot be opened");
    else if (table.pread(pack->file, mark, sizeof mark, pack->offset + pack->size) != sizeof mark
             || table.strncmp(mark, pack->mark, sizeof mark))
        REFUSE(pack->path, "it is cut short or damaged");
    else pack->is_usable = 1;
}

/* Names the files that lie where an absent pack should. Returns whether there is any pack. */
static int survey_folder(void) {
    char path[4096];
    const char *joiner = PACKS->path, *slash = table.strrchr(joiner, '/');
    table.snprintf(path, sizeof path, "%.*spacks", slash ? (int)(slash + 1 - joiner) : 0, joiner);
    DIR *folder = table.opendir(path);
    int found = 0;
    for (struct dirent *file; folder && (file = table.readdir(folder));) {
        found |= file->d_name[0] != '.';
        for (struct pack *pack = PACKS + 1; pack < PACKS + table.pack_count; pack++)
            if (!pack->data && pack->stand_in
                && !table.strncmp(file->d_name, AT(pack->name), pack->stem_size))
                REFUSE(file->d_name, "it is from another build, or the loader passed it over");
    }
    if (folder) table.closedir(folder);
    return found;
}

static void advise(void) {
    const char *quiet = table.getenv("WHEELSLIM_QUIET");
    if (quiet && *quiet && *quiet != '0') return;
    for (long *node = (long *)AT(table.nodes); *node && !*table.has_advised; node++)
        if (!table.access(AT(*node), F_OK))
            *table.has_advised = 1, table.dprintf(2, "%s\n", AT(table.advice));
}

static void copy(struct pack *pack, long source, char *to, long size) {
    if (size && (pack->file < 0 || table.pread(pack->file, to, size, pack->offset + source) != size))
        table.memcpy(to, pack->data + source, size);
}

/* Maps a run's whole pages if they lie in the file as they do in memory, and copies the rest. */
static void place(struct run *run, long page) {
    struct pack *pack = PACKS + run->pack;
    long head = -(long)run->placed & (page - 1), offset = pack->offset + run->source + head;
    long pages = (run->size - head) & -page;
    if (pack->file < 0 || run->size < table.smallest_mapped || pages <= 0 || offset & (page - 1)
        || table.mmap(run->placed + head, pages, PROT_READ, MAP_PRIVATE | MAP_FIXED, pack->file,
                      offset) == MAP_FAILED)
        head = pages = 0;
    copy(pack, run->source, run->placed, head);
    copy(pack, run->source + head + pages, run->placed + head + pages, run->size - head - pages);
}

/* A header counts a fatbin's bytes or a bundle's entries, and an entry holds its code's offset. */
static void lay_out(struct container *container, char *start, long page) {
    long size = 0;
    for (struct run *run = RUNS + container->first_run; run < RUNS + container->end_run; run++) {
        if (!PACKS[run->pack].is_usable) continue;
        size += -size & (run->alignment - 1);
        run->placed = start + size;
        place(run, page);
        if (run->entry) table.memcpy(RUNS[run->entry].placed, &size, sizeof size);
        *(long *)(start + container->counter) += run->weight;
        size += run->size;
    }
}

__attribute__((section(".join"))) void join(void) {
    long absent = 0, page = table.getpagesize();
    for (struct pack *pack = PACKS + 1; pack < PACKS + table.pack_count; pack++)
        if (!pack->data && pack->stand_in) absent++;
        else open_pack(pack);
    for (long n = 0; n < table.container_count; n++) lay_out(CONTAINERS + n, start_of(n), page);
    table.mprotect(AT(table.room), table.room_size, PROT_READ);
    for (struct pack *pack = PACKS + 1; pack < PACKS + table.pack_count; pack++)
        if (pack->file >= 0) table.close(pack->file);
    if (absent && table.dl_iterate_phdr(find_file, PACKS) && !survey_folder()
        && absent == table.pack_count - 1)
        advise();
}
