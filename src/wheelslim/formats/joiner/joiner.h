/* The table that tells the joiner what to do, and the functions that its three files share.

   table.py describes the same records, and writer.py fills them in. The code has no data or
   relocations of its own: all that it reads, writes or calls, it reaches through `table`. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#pragma GCC visibility push(hidden)

/* Where something lies in the joiner, in bytes from the start of `table`. */
typedef long distance;

/* A file with one library's code for one group of GPUs. Pack 0 is the data in the joiner itself. */
struct pack {
    const char *linked; /* its data, if the dynamic linker found the file */
    long size;
    distance name;   /* of its file */
    distance group;  /* which its name holds, as sm90 is in libpack-HASH-sm90-part2.MARK.so.1 */
    distance cure;   /* the sentence that says how to install it again */
    long is_default; /* a plain install brings it */
    char mark[16];   /* a hash of the data, which also follows the data in the file */

    /* These start as zeros. */
    const char *data;  /* set once a sound file is found */
    char *path;        /* of that file, or else of the file that `fault` is about */
    long offset;       /* of the data in that file */
    const char *fault; /* why a file of this pack's name cannot be used */
    long likeness;     /* how near `path` comes to being this pack */
};

/* Bytes that follow one another both in a pack and in a container. */
struct run {
    long pack;
    long source; /* where they start in the pack's data */
    long size;
    long alignment;
    long weight;  /* what they add to the counter in the container's header */
    long entry;   /* in a HIP bundle, the run that starts with this one's offset; otherwise 0 */
    char *placed; /* where they are in memory, once that is known */
};

/* A fatbin or a HIP bundle. Its first run is its header. */
struct container {
    distance start;
    long spare;   /* 0, or a page size: the container may start up to so many bytes later */
    long counter; /* the offset of the header's count of bytes or entries */
    long first_run;
    long end_run;
};

struct folder {
    struct folder *next;
    char name[];
};

/* What later joiners in the process read of this one. Other releases of wheelslim wrote some of
   them, so a change to this record needs a new magic number. */
struct history {
    long magic;
    long package; /* a hash of the release that the joiner belongs to */
    long has_advised;
    long mapped_runs;
    struct folder *sys_path; /* if it was read; it is never freed */
};

#define IMPORTED(name) __typeof__(name) *name

struct libc {
    IMPORTED(access);
    IMPORTED(asprintf);
    IMPORTED(calloc);
    IMPORTED(close);
    IMPORTED(closedir);
    IMPORTED(dl_iterate_phdr);
    IMPORTED(dprintf);
    IMPORTED(free);
    IMPORTED(getenv);
    IMPORTED(getpagesize);
    IMPORTED(memcmp);
    IMPORTED(memcpy);
    IMPORTED(mmap);
    IMPORTED(mprotect);
    IMPORTED(munmap);
    IMPORTED(open);
    IMPORTED(opendir);
    IMPORTED(pread);
    IMPORTED(readdir);
    IMPORTED(readlink);
    IMPORTED(realpath);
    IMPORTED(strcspn);
    IMPORTED(strlen);
    IMPORTED(strncmp);
    IMPORTED(strstr);
    IMPORTED(secure_getenv); /* null before glibc 2.17 */
};

/* All of these are null in a process without CPython. */
struct python {
    void *(*PyThreadState_GetUnchecked)(void);  /* null before 3.13 */
    void *(*_PyThreadState_UncheckedGet)(void); /* null from 3.13 on */
    void *(*PyGILState_GetThisThreadState)(void);
    void *(*PySys_GetObject)(const char *name);
    long (*PyList_Size)(void *list);
    void *(*PyList_GetItem)(void *list, long index);
    void *(*PyList_GetItemRef)(void *list, long index); /* null before 3.13 */
    void *(*PyUnicode_EncodeFSDefault)(void *text);
    char *(*PyBytes_AsString)(void *bytes);
    void (*Py_IncRef)(void *object);
    void (*Py_DecRef)(void *object);
    void (*PyErr_Clear)(void);
    void (*PyErr_Fetch)(void **type, void **value, void **traceback);
    void (*PyErr_Restore)(void *type, void *value, void *traceback);
};

extern struct table {
    struct history history;
    distance packs;
    long pack_count;
    distance runs;
    long run_count;
    distance containers;
    long container_count;
    distance room; /* the zero-filled memory that the containers are laid out in */
    long room_size;
    long smallest_mapped;  /* smaller runs are copied */
    long data_address;     /* of the data in a pack's own address space */
    distance top_folder;   /* which holds the joiner and the packs' folder, as demo.device */
    distance addon_prefix; /* of the add-ons' .dist-info folders, as demo_device_ */
    distance groups;       /* the release's groups, as a list of distances that ends with 0 */
    distance gpu_nodes;    /* the device files that show a GPU, as such a list */
    distance no_addon_advice;
    distance no_sys_path_advice;
    struct libc libc;
    struct python python;
} table;

#define AT(distance) ((char *)((long)&table + (distance)))
#define PACKS ((struct pack *)AT(table.packs))
#define PACKS_END (PACKS + table.pack_count)
#define RUNS ((struct run *)AT(table.runs))
#define CONTAINERS ((struct container *)AT(table.containers))
#define LIBC table.libc
#define PYTHON table.python

/* folders.c */
bool starts_with(const char *text, const char *start);
struct folder *list_folders(const char *joiner_path, struct folder *sys_path);
struct folder *read_sys_path(void);
void free_folders(struct folder *folders);

/* packs.c */
void find_packs(const struct history *earlier);
int open_pack(const struct pack *pack);
void release_packs(void);
