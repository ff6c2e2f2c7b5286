/* Lists the folders in which Python would look for the package, and so for its add-ons. */
#include "joiner.h"

bool starts_with(const char *text, const char *start) {
    return LIBC.strncmp(text, start, LIBC.strlen(start)) == 0;
}

/* Appends a folder at the `end` of a list, and returns the new end. Its name will end with a
   slash. As on sys.path, an empty name stands for the current folder. */
static struct folder **add_folder(struct folder **end, const char *name, long length) {
    if (length == 0)
        return add_folder(end, ".", 1);
    struct folder *folder = LIBC.calloc(1, sizeof *folder + length + sizeof "/");
    if (!folder)
        return end;
    LIBC.memcpy(folder->name, name, length);
    if (name[length - 1] != '/')
        folder->name[length] = '/';
    *end = folder;
    return &folder->next;
}

void free_folders(struct folder *folders) {
    while (folders) {
        struct folder *next = folders->next;
        LIBC.free(folders);
        folders = next;
    }
}

/* Returns whether this thread may call Python. It must never wait for the GIL: it holds the
   dynamic linker's lock, which the thread that has the GIL may need for an import. */
static bool holds_gil(void) {
    void *running = NULL;
    if (PYTHON.PyThreadState_GetUnchecked)
        running = PYTHON.PyThreadState_GetUnchecked();
    else if (PYTHON._PyThreadState_UncheckedGet)
        running = PYTHON._PyThreadState_UncheckedGet();
    return running && running == PYTHON.PyGILState_GetThisThreadState();
}

/* Returns a new reference to a list's item. In free-threaded Python, another thread could free a
   borrowed reference. */
static void *list_item(void *list, long index) {
    if (PYTHON.PyList_GetItemRef)
        return PYTHON.PyList_GetItemRef(list, index);
    void *item = PYTHON.PyList_GetItem(list, index);
    PYTHON.Py_IncRef(item);
    return item;
}

/* Appends an entry of sys.path. Like `import`, it skips an entry that is not a string. */
static struct folder **add_entry(struct folder **end, void *entry) {
    void *encoded = entry ? PYTHON.PyUnicode_EncodeFSDefault(entry) : NULL;
    if (!encoded) {
        PYTHON.PyErr_Clear();
        return end;
    }
    const char *name = PYTHON.PyBytes_AsString(encoded);
    end = add_folder(end, name, LIBC.strlen(name));
    PYTHON.Py_DecRef(encoded);
    return end;
}

/* Returns a copy of sys.path, or null if there is no Python or this thread lacks the GIL. It calls
   no method that a subclass could override, since Python code might give up the GIL. */
struct folder *read_sys_path(void) {
    if (!holds_gil())
        return NULL;
    void *type, *value, *traceback;
    PYTHON.PyErr_Fetch(&type, &value, &traceback);

    struct folder *folders = NULL;
    struct folder **end = &folders;
    void *list = PYTHON.PySys_GetObject("path");
    PYTHON.Py_IncRef(list);
    for (long index = 0; list && index < PYTHON.PyList_Size(list); index++) {
        void *entry = list_item(list, index);
        end = add_entry(end, entry);
        PYTHON.Py_DecRef(entry);
    }
    PYTHON.Py_DecRef(list);

    PYTHON.PyErr_Restore(type, value, traceback);
    return folders;
}

/* Appends the entries of PYTHONPATH, except in a set-user-ID program. */
static struct folder **add_pythonpath(struct folder **end) {
    const char *rest = LIBC.secure_getenv ? LIBC.secure_getenv("PYTHONPATH") : NULL;
    while (rest && *rest) {
        long length = LIBC.strcspn(rest, ":");
        end = add_folder(end, rest, length);
        rest += length;
        if (*rest == ':')
            rest++;
    }
    return end;
}

/* Returns the offset of the last component in the first `length` bytes of a path. */
static long start_of_last_name(const char *path, long length) {
    while (length > 0 && path[length - 1] != '/')
        length--;
    return length;
}

/* Resolves the .. components at the end of a folder's path as text, and returns the length that
   remains: that of site/ for site/demo/../. Returns -1 if there are too many of them. */
static long without_steps_up(const char *path, long length) {
    long steps_up = 0;
    while (length > 0) {
        long start = start_of_last_name(path, length - 1);
        bool leads_nowhere = path[start] == '/' || starts_with(path + start, "./");
        if (starts_with(path + start, "../"))
            steps_up++;
        else if (steps_up == 0)
            return length;
        else if (!leads_nowhere)
            steps_up--;
        length = start;
    }
    return steps_up == 0 ? 0 : -1;
}

/* Appends the folder that the package is installed in, taken from the joiner's path. For
   site/demo/../demo.device/JOINER, it appends both site/demo/.. and site. They differ if demo is a
   symbolic link, as in environments that are made of links to several wheels. */
static struct folder **add_own_folders(struct folder **end, const char *path) {
    long file_start = start_of_last_name(path, LIBC.strlen(path));
    if (file_start == 0)
        return end;
    /* If the joiner was copied out of its own folder, its parent may be one that anyone can write
       to, so that is not searched. */
    long length = start_of_last_name(path, file_start - 1);
    long name_length = LIBC.strlen(AT(table.top_folder));
    if (!starts_with(path + length, AT(table.top_folder)) || path[length + name_length] != '/')
        return end;
    end = add_folder(end, path, length);
    long plain_length = without_steps_up(path, length);
    if (plain_length < 0 || plain_length == length)
        return end;
    return add_folder(end, path, plain_length);
}

static bool is_top_folder_a_link(const struct folder *folder) {
    char *path;
    if (LIBC.asprintf(&path, "%s%s", folder->name, AT(table.top_folder)) < 0)
        return false;
    char letter;
    bool is_link = LIBC.readlink(path, &letter, 1) >= 0;
    LIBC.free(path);
    return is_link;
}

/* Appends the folder that a wheel is really unpacked in, by resolving its .dist-info/METADATA. */
static struct folder **add_wheel(struct folder **end, const struct folder *farm, const char *info) {
    char *path;
    if (LIBC.asprintf(&path, "%s%s/METADATA", farm->name, info) < 0)
        return end;
    char real[PATH_MAX];
    if (LIBC.realpath(path, real)) {
        long file_start = start_of_last_name(real, LIBC.strlen(real));
        end = add_folder(end, real, start_of_last_name(real, file_start - 1));
    }
    LIBC.free(path);
    return end;
}

/* Appends the real folder of each add-on that is linked into `farm`. pex makes each top-level
   folder a link into one wheel, which leaves out what other wheels have in that folder. */
static struct folder **add_linked_wheels(struct folder **end, const struct folder *farm) {
    DIR *files = is_top_folder_a_link(farm) ? LIBC.opendir(farm->name) : NULL;
    if (!files)
        return end;
    for (struct dirent *file = LIBC.readdir(files); file; file = LIBC.readdir(files)) {
        if (starts_with(file->d_name, AT(table.addon_prefix)))
            end = add_wheel(end, farm, file->d_name);
    }
    LIBC.closedir(files);
    return end;
}

/* Returns the folders to search, in order: the joiner's own, those of `sys_path`, and the real
   folders of linked add-ons. PYTHONPATH is added if this joiner could not read sys.path itself. */
struct folder *list_folders(const char *joiner_path, struct folder *sys_path) {
    struct folder *folders = NULL;
    struct folder **end = add_own_folders(&folders, joiner_path);
    for (struct folder *folder = sys_path; folder; folder = folder->next)
        end = add_folder(end, folder->name, LIBC.strlen(folder->name));
    if (!table.history.sys_path)
        end = add_pythonpath(end);

    struct folder *linked = NULL;
    struct folder **linked_end = &linked;
    for (struct folder *folder = folders; folder; folder = folder->next)
        linked_end = add_linked_wheels(linked_end, folder);
    *end = linked;
    return folders;
}
