/* Calls layerbisect.h as its arguments say. It is both C99 and C++.
 *
 *     FOLDER PRECISION [rows TAP TYPE ROWS WIDTH | positions TAP PLANES ROWS | link FILE TARGET | abort]...
 *
 * Values are taken from stdin in turn. */
#include <stdio.h> /* first, so that the header can't count on choosing the feature macros */

#include "layerbisect.h"
#include "layerbisect.h"

#ifndef __cplusplus
int symlink(const char *, const char *);
#endif

static int64_t values[1 << 16];

static void take(size_t size) {
    if (size <= sizeof values && fread(values, 1, size, stdin) != size) exit(3);
}

int main(int count, char **words) {
    static const size_t sizes[] = {4, 2, 2, 8, 4, 8};
    layerbisect_dump dump;
    int at = 3;
    layerbisect_open(&dump, words[1], strcmp(words[2], "none") == 0 ? NULL : words[2]);
    while (at < count) {
        char **step = words + at;
        if (strcmp(step[0], "rows") == 0) {
            const size_t rows = (size_t)atol(step[3]), width = (size_t)atol(step[4]);
            take(rows * width * sizes[atoi(step[2])]);
            layerbisect_append(&dump, step[1], (layerbisect_type)atoi(step[2]), values, rows, width);
            at += 5;
        } else if (strcmp(step[0], "positions") == 0) {
            const size_t planes = (size_t)atol(step[2]), rows = (size_t)atol(step[3]);
            static int32_t t[1 << 12];
            take(4 * planes * rows);
            memcpy(t, values, 4 * planes * rows);
            layerbisect_append_positions(&dump, step[1], t, planes > 1 ? t + rows : NULL,
                                         planes > 1 ? t + 2 * rows : NULL, rows);
            at += 4;
        } else if (strcmp(step[0], "link") == 0) {
            remove(step[1]);
            if (symlink(step[2], step[1]) != 0) return 3;
            at += 3;
        } else {
            _exit(4);
        }
    }
    if (layerbisect_close(&dump) == 0) return layerbisect_close(&dump);
    fprintf(stderr, "%s\n", dump.error);
    return 2;
}
