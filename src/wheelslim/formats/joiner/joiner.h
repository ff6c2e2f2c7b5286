/* The table that tells the joiner what to do, and the functions that its three files share.

   The joiner assembles a host library's containers (fatbins or HIP bundles) at load time. It takes
   their bytes from packs, which are the data files that add-on wheels install.

   table.py describes the same records, and writer.py fills them in. The code has no global
   variables or relocations of its own. It reaches all its data and libc through `table`. */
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
    distance group;  /* its GPU group, such as sm90 for libpack-HASH-sm90-part2.MARK.so.1 */
    distance cure;   /* the sentence that says how to install it again */
    long is_default; /* an install without extras brings it */
    char mark[16];   /* a hash of the data, which also follows the data in the file */

    /* The remaining fields start as zeros, and are set at load time. */
    const char *data;  /* set once a usable file is found */
    char *path;        /* of that file, or else of the file that `fault` is about */
    long offset;       /* of the data in that file */
    const char *fault; /* why a file of this pack's name cannot be used */
    long likeness;     /* how closely `path` matches this pack; see `enum likeness` */
};

/* A range of bytes that is copied or mapped from a pack into a container. */
struct run {
    long pack;
    long source; /* where they start in the pack's data */
    long size;
    long alignment;
    long weight;  /* what they add to the counter in the container's header */
    long entry;   /* for a bundle's code, the run of the entry that holds its offset; else 0 */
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

/* A linked list of folders to search for packs. */
struct folder {
    struct folder *next;
    char name[];
};

/* The state that this joiner shares with joiners that the process loads later. Those may come from
   other versions of wheelslim, so a change to this record needs a new magic number. */
struct history {
    long magic;
    long package; /* a hash of the release that the joiner belongs to */
    long has_advised; /* it has printed its hint about absent add-ons */
    long mapped_runs;
    struct folder *sys_path; /* null unless sys.path could be read; never freed */
};

#define IMPORTED(name) __typeof__(name) *name

/* The dynamic linker fills in these two records, in the order that table.py lists. */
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
    distance top_folder;   /* the folder of the joiner and of packs/, such as demo.device */
    distance addon_prefix; /* of the add-ons' .dist-info folders, such as demo_device_ */
    distance groups;       /* the release's groups, as a list of distances that ends with 0 */
    distance gpu_nodes;    /* the device files that show a GPU, in the same form */
    distance no_addon_advice;    /* printed on a machine with a GPU and no add-on */
    distance no_sys_path_advice; /* printed if a default pack is absent and sys.path is unknown */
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
