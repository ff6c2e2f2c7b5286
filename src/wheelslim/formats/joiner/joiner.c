/* Assembles a library's fatbins and HIP bundles from the packs that add-ons have installed.
   joiner.h defines the terms.

   `join` is the joiner's constructor, and so runs before those of its host library. packs.c finds
   the packs, in the folders that folders.c lists. build.sh compiles the three files, and writer.py
   wraps the result in a library. */
#include "joiner.h"

/* Linux allows a process 65,530 mappings, and a mapped run costs two. So once all joiners in the
   process have mapped MANY_MAPPED_RUNS, they map only large runs. At MOST_MAPPED_RUNS, which is a
   quarter of the limit, they copy all further runs. */
#define MANY_MAPPED_RUNS 6144
#define MOST_MAPPED_RUNS 8192
#define LARGE_RUN (1024 * 1024)

/* Returns where a container starts. If a pack is absent, the later runs move forward, and could no
   longer be mapped. So a fatbin's start is shifted until its largest run has its old page offset.

   glibc calls this while it relocates the host, when libc may not be ready for use. So only the
   packs that the dynamic linker found count here. Packs that are found later still fit. */
__attribute__((section(".start_of"))) char *start_of(unsigned number) {
    const struct container *container = CONTAINERS + number;
    if (!container->spare)
        return AT(container->start);
    long absent = 0;
    long largest = 0;
    long shift = 0;
    for (struct run *run = RUNS + container->first_run; run < RUNS + container->end_run; run++) {
        if (!PACKS[run->pack].linked) {
            absent += run->size;
        } else if (run->size > largest) {
            largest = run->size;
            shift = absent;
        }
    }
    return AT(container->start + shift % container->spare);
}

/* Adds a loaded library's history to `sum`, if it is a joiner. A joiner's table starts one of its
   writable segments. */
static int add_history(struct dl_phdr_info *library, size_t size, void *sum) {
    struct history *earlier = sum;
    if (!library->dlpi_name || !LIBC.strstr(library->dlpi_name, "libdevice"))
        return 0;
    for (int number = 0; number < library->dlpi_phnum; number++) {
        const Elf64_Phdr *segment = library->dlpi_phdr + number;
        const struct history *history = (void *)(library->dlpi_addr + segment->p_vaddr);
        bool is_data = segment->p_type == PT_LOAD && (segment->p_flags & PF_W);
        if (!is_data || segment->p_filesz < sizeof table || history->magic != table.history.magic)
            continue;
        earlier->mapped_runs += history->mapped_runs;
        if (history->sys_path)
            earlier->sys_path = history->sys_path;
        if (history->package == table.history.package && history->has_advised)
            earlier->has_advised = true;
    }
    return 0;
}

/* Sets `placed`, the address in the container, for each run whose pack was found. */
static void place_runs(unsigned number) {
    const struct container *container = CONTAINERS + number;
    char *start = start_of(number);
    long size = 0;
    for (struct run *run = RUNS + container->first_run; run < RUNS + container->end_run; run++) {
        if (!PACKS[run->pack].data)
            continue;
        long padding = -size & (run->alignment - 1);
        run->placed = start + size + padding;
        size += padding + run->size;
    }
}

/* Copies a run's bytes from `start` to `end`. Using pread avoids a page fault for each page. */
static void copy_bytes(const struct run *run, int file, long start, long end) {
    const struct pack *pack = PACKS + run->pack;
    char *to = run->placed + start;
    long source = run->source + start;
    long size = end - start;
    if (size == 0)
        return;
    if (file < 0 || LIBC.pread(file, to, size, pack->offset + source) != size)
        LIBC.memcpy(to, pack->data + source, size);
}

static bool is_worth_mapping(const struct run *run, const struct history *earlier) {
    long mapped = earlier->mapped_runs + table.history.mapped_runs;
    if (run->size < table.smallest_mapped || mapped >= MOST_MAPPED_RUNS)
        return false;
    return mapped < MANY_MAPPED_RUNS || run->size >= LARGE_RUN;
}

/* Maps a run's whole pages from its file, and copies its two ends. Returns false if the run has
   different page offsets in the file and in memory, or if mmap fails. */
static bool map_run(const struct run *run, int file) {
    long page = LIBC.getpagesize();
    long head = -(long)run->placed & (page - 1);
    long size = (run->size - head) / page * page;
    long offset = PACKS[run->pack].offset + run->source + head;
    if (file < 0 || size <= 0 || offset % page != 0)
        return false;
    int flags = MAP_PRIVATE | MAP_FIXED;
    if (LIBC.mmap(run->placed + head, size, PROT_READ, flags, file, offset) == MAP_FAILED)
        return false;
    copy_bytes(run, file, 0, head);
    copy_bytes(run, file, head + size, run->size);
    return true;
}

/* Maps or copies every run of one pack into its container. */
static void fill_runs(const struct pack *pack, const struct history *earlier) {
    int file = open_pack(pack);
    for (struct run *run = RUNS; run < RUNS + table.run_count; run++) {
        if (PACKS + run->pack != pack)
            continue;
        if (is_worth_mapping(run, earlier) && map_run(run, file))
            table.history.mapped_runs++;
        else
            copy_bytes(run, file, 0, run->size);
    }
    if (file >= 0)
        LIBC.close(file);
}

/* Writes the size or count into a container's header, and the offsets into a bundle's entries. */
static void finish_headers(const struct container *container) {
    char *start = RUNS[container->first_run].placed;
    long *counter = (long *)(start + container->counter);
    for (struct run *run = RUNS + container->first_run; run < RUNS + container->end_run; run++) {
        if (!run->placed)
            continue;
        *counter += run->weight;
        long offset = run->placed - start;
        if (run->entry)
            LIBC.memcpy(RUNS[run->entry].placed, &offset, sizeof offset);
    }
}

/* The constructor: finds the packs, assembles every container, and makes them all read-only. */
__attribute__((section(".join"))) void join(void) {
    struct history earlier = {0};
    LIBC.dl_iterate_phdr(add_history, &earlier);
    find_packs(&earlier);
    for (long number = 0; number < table.container_count; number++)
        place_runs(number);
    for (struct pack *pack = PACKS; pack < PACKS_END; pack++) {
        if (pack->data)
            fill_runs(pack, &earlier);
    }
    for (long number = 0; number < table.container_count; number++)
        finish_headers(CONTAINERS + number);
    LIBC.mprotect(AT(table.room), table.room_size, PROT_READ);
    release_packs();
}
