/* A real k0s with the fault "exit": the service fails, and every other command is REAL's. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (argc > 1 && (!strcmp(argv[1], "controller") || !strcmp(argv[1], "worker"))) {
        fputs("Error: this release was made to exit at start\n", stderr);
        return 1;
    }
    execv(REAL, argv);
    perror(REAL);
    return 127;
}
