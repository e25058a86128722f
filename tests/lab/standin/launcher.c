/*
 * Runs the zip appended to this executable, inside this process. Python is loaded
 * and not exec'd, so that /proc/PID/exe and /proc/PID/cmdline read as real k0s's do.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "versions.h" /* written by build.py */

#define LIBPYTHON "libpython3.13.so.1.0"

static int is(const char *word, const char *one, const char *other) {
    return !strcmp(word, one) || !strcmp(word, other);
}

/* The lab asks for the version before each child starts, and also outside its hosts. */
static const char *version_text(int argc, char **argv) {
    if (argc < 2 || argc > 3 || strcmp(argv[1], "version")) return NULL;
    if (argc == 2) return VERSION_LINE;
    if (is(argv[2], "--json", "-j")) return VERSION_JSON;
    if (is(argv[2], "--all", "-a")) return VERSION_ALL;
    return NULL;
}

int main(int argc, char **argv) {
    const char *text = version_text(argc, argv);
    if (text) return puts(text) < 0;

    /* Global, because extension modules expect Python's symbols in the executable. */
    void *python = dlopen(LIBPYTHON, RTLD_LAZY | RTLD_GLOBAL);
    int (*run)(int, char **) = python ? dlsym(python, "Py_BytesMain") : NULL;
    if (!run) {
        fprintf(stderr, "Error: the stand-in k0s runs only on a lab host: %s\n", dlerror());
        return 1;
    }

    /* /proc/self/exe stays this release even after an upgrade renames another over its path. */
    char *args[argc + 5];
    args[0] = "/usr/bin/python3.13";
    args[1] = "-IBu";
    args[2] = "-c";
    args[3] = "import sys; sys.path.insert(0, '/proc/self/exe'); del sys.argv[0]\n"
              "from k0s.cli import main; main()";
    memcpy(args + 4, argv, (argc + 1) * sizeof *argv);
    return run(argc + 4, args);
}
