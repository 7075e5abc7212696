/* layerbisect.h: writes a layerbisect dump from C99 or C++ on a POSIX system. There is nothing to build or link.
 *
 *     layerbisect_dump dump;
 *     layerbisect_open(&dump, "ours", "f16");
 *     layerbisect_append(&dump, "ids", LAYERBISECT_I32, ids, rows, 1);
 *     layerbisect_append(&dump, "layer.0.out", LAYERBISECT_F16, hidden, rows, width);
 *     if (layerbisect_close(&dump) != 0) fprintf(stderr, "%s\n", dump.error);
 *
 * Each call returns 0, or -1 with the reason in `error`. After a failure the later calls do nothing and the dump stays
 * marked as unfinished, so it is enough to check the last. Use a dump from one thread at a time.
 * Names that start with `lb__` are private. MIT licence.
 */
#ifndef LAYERBISECT_H
#define LAYERBISECT_H

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "layerbisect dumps are little-endian"
#endif

/* Under -std=c99, glibc hides these flags, and a header can't ask for them once another has been included. */
#ifdef O_NOFOLLOW
#define LB__OPEN (O_NOFOLLOW | O_CLOEXEC | O_NONBLOCK)
#else
#define LB__OPEN (__O_NOFOLLOW | __O_CLOEXEC | O_NONBLOCK)
#endif

typedef enum {
    LAYERBISECT_F32,
    LAYERBISECT_F16,
    LAYERBISECT_BF16,
    LAYERBISECT_F64,
    LAYERBISECT_I32,
    LAYERBISECT_I64
} layerbisect_type;

typedef struct {
    char name[48];
    layerbisect_type type;
    size_t rows, width;
    int32_t *positions; /* rows x 3; they are stored plane by plane, so they wait here until all rows are known */
} lb__tap;

typedef struct {
    char error[1400]; /* empty until a call fails; the other fields are private */
    char folder[1024], path[1024 + 260], precision[8];
    int lock;
    lb__tap *taps;
    size_t tap_count;
} layerbisect_dump;

/* Makes `folder` if its parent exists, and removes the dump that was in it. `precision` tells `compare` how much
 * rounding to allow: "f32", "f16", "bf16", "q8", "int8", "fp8", "q4" or NULL. */
static inline int layerbisect_open(layerbisect_dump *dump, const char *folder, const char *precision);

/* Adds `rows` rows of `width` values in host memory to a tap. `ids` and `argmax` have width 1; `pixels` any width.
 * In a mixture of experts, `layer.N.router` has a logit for each expert, and `layer.N.experts` the k chosen ids. */
static inline int layerbisect_append(layerbisect_dump *dump, const char *tap, layerbisect_type type, const void *values,
                                     size_t rows, size_t width);

/* Adds rows to `positions` or `decode.positions`. For a model with one plane, `h` and `w` are NULL. */
static inline int layerbisect_append_positions(layerbisect_dump *dump, const char *tap, const int32_t *t,
                                               const int32_t *h, const int32_t *w, size_t rows);

/* Finishes the dump, and frees it even after a failure. */
static inline int layerbisect_close(layerbisect_dump *dump);

/* ---- Names ---- */

static const char *const lb__suffixes[] = {"f32", "f16", "bf16", "f64", "i32", "i64", NULL};
static const size_t lb__sizes[] = {4, 2, 2, 8, 4, 8};

/* In a pattern, # stands for a number without leading zeros. */
static inline int lb__matches(const char *name, const char *pattern) {
    for (; *pattern; pattern++) {
        size_t length = *pattern == '#' ? strspn(name, "0123456789") : (size_t)(*name == *pattern);
        if (length == 0 || (length > 1 && *name == '0')) return 0;
        name += length;
    }
    return *name == '\0';
}

static inline int lb__is_one_of(const char *name, const char *const *patterns) {
    while (*patterns && !lb__matches(name, *patterns)) patterns++;
    return *patterns != NULL;
}

/* The prompt tap that a decode tap mirrors. */
static inline const char *lb__site(const char *tap) { return strncmp(tap, "decode.", 7) == 0 ? tap + 7 : tap; }

static inline int lb__is_tap(const char *name) {
    static const char *const picture[] = {"pixels", "vision.embed", "vision.layer.#.out",
                                          "pooled", "deepstack.#",  NULL};
    static const char *const token[] = {"ids",            "embed",           "positions",   "layer.#.attn",
                                        "layer.#.router", "layer.#.experts", "layer.#.mlp", "layer.#.out",
                                        "final_norm",     "logits",          "argmax",      NULL};
    return lb__is_one_of(name, picture) || lb__is_one_of(lb__site(name), token);
}

static inline int lb__is_side_file(const char *name) {
    static const char *const side_files[] = {"layer.#.margin", "layer.#.residual", "topk.ids", "topk.logits", NULL};
    return lb__is_one_of(lb__site(name), side_files);
}

enum { LB__OTHER_FILE, LB__OWN_FILE, LB__PICTURE_FILE, LB__TENSOR_FILE, LB__NUMPY_FILE };

static inline int lb__file_kind(const char *file) {
    static const char *const own[] = {".", "..", ".unfinished", "manifest.json", NULL};
    const char *dot = strrchr(file, '.');
    char stem[64] = {0};
    if (lb__is_one_of(file, own)) return LB__OWN_FILE;
    if (!dot || (size_t)(dot - file) >= sizeof stem) return LB__OTHER_FILE;
    memcpy(stem, file, (size_t)(dot - file));
    if (lb__matches(stem, "picture.#")) return LB__PICTURE_FILE;
    if (!lb__is_tap(stem) && !lb__is_side_file(stem)) return LB__OTHER_FILE;
    if (strcmp(dot, ".npy") == 0) return LB__NUMPY_FILE;
    return lb__is_one_of(dot + 1, lb__suffixes) ? LB__TENSOR_FILE : LB__OTHER_FILE;
}

/* ---- Files ---- */

static inline int lb__fail(layerbisect_dump *dump, const char *subject, const char *problem) {
    if (!dump->error[0]) snprintf(dump->error, sizeof dump->error, "%.1200s: %.190s", subject, problem);
    return -1;
}

/* The path of a file in the dump, which lasts until the next call. */
static inline const char *lb__path(layerbisect_dump *dump, const char *file) {
    size_t length = strlen(dump->folder);
    memcpy(dump->path, dump->folder, length);
    snprintf(dump->path + length, sizeof dump->path - length, "/%.255s", file);
    return dump->path;
}

/* Makes a file or adds to one. It is opened anew each time, since taps can outnumber the open-file limit. */
static inline int lb__write(layerbisect_dump *dump, const char *file, int is_new, const void *data, size_t size) {
    const char *bytes = (const char *)data;
    int descriptor = open(lb__path(dump, file), LB__OPEN | O_WRONLY | (is_new ? O_CREAT | O_EXCL : O_APPEND), 0600);
    if (descriptor < 0) return lb__fail(dump, dump->path, strerror(errno));
    while (size > 0 && !dump->error[0]) {
        ssize_t written = write(descriptor, bytes, size < (1u << 30) ? size : (1u << 30));
        if (written < 0 && errno != EINTR) lb__fail(dump, dump->path, strerror(errno));
        if (written > 0) {
            bytes += written;
            size -= (size_t)written;
        }
    }
    if (close(descriptor) != 0) lb__fail(dump, dump->path, strerror(errno));
    return dump->error[0] ? -1 : 0;
}

/* Whether the folder holds a file of this kind. If so, dump->path names it. */
static inline int lb__holds(layerbisect_dump *dump, int kind) {
    struct dirent *entry = NULL;
    DIR *entries = opendir(dump->folder);
    if (!entries) return 0;
    while ((entry = readdir(entries)) != NULL && lb__file_kind(entry->d_name) != kind) continue;
    if (entry) lb__path(dump, entry->d_name);
    closedir(entries);
    return entry != NULL;
}

/* Writing a dump removes the files that have a dump's names, so those must be an earlier dump's. This looks at the
   manifest's start with the blanks left out. A link is no obstacle, since it is only unlinked. */
static inline int lb__has_foreign_file(layerbisect_dump *dump) {
    const int has_taps = lb__holds(dump, LB__TENSOR_FILE);
    const int is_bare_dump = has_taps && !lb__holds(dump, LB__OTHER_FILE);
    char text[8192];
    size_t kept = 0;
    ssize_t length, at;
    int descriptor;
    if (lb__holds(dump, LB__NUMPY_FILE)) return 1; /* no writer of ours makes these */
    if (access(lb__path(dump, ".unfinished"), F_OK) == 0) return 0; /* there may be half a manifest */
    descriptor = open(lb__path(dump, "manifest.json"), LB__OPEN | O_RDONLY);
    if (descriptor < 0 && errno != ENOENT && errno != ELOOP) return 1;
    if (descriptor < 0) return !is_bare_dump && (lb__holds(dump, LB__TENSOR_FILE) || lb__holds(dump, LB__PICTURE_FILE));
    length = read(descriptor, text, sizeof text - 1);
    close(descriptor);
    for (at = 0; at < length; at++) {
        if (!strchr(" \t\r\n", text[at])) text[kept++] = text[at];
    }
    text[kept] = '\0';
    if (strstr(text, "\"format\":")) return !strstr(text, "\"format\":\"layerbisect-dump\"");
    return !has_taps || (!strstr(text, "\"version\":1,") && !strstr(text, "\"version\":1}"));
}

static inline int lb__make_folder(layerbisect_dump *dump) {
    int descriptor;
    if (mkdir(dump->folder, 0700) != 0 && errno != EEXIST) return lb__fail(dump, dump->folder, strerror(errno));
    descriptor = open(dump->folder, LB__OPEN | O_RDONLY);
    if (descriptor < 0) {
        return lb__fail(dump, dump->folder, errno == ELOOP ? "is a symlink; give the real folder" : strerror(errno));
    }
    close(descriptor);
    if (lb__has_foreign_file(dump)) {
        return lb__fail(dump, dump->path, errno == ENOTDIR ? strerror(errno) : "is not a dump's; use another folder");
    }
    return 0;
}

static inline int lb__take_lock(layerbisect_dump *dump) {
    struct stat status;
    dump->lock = open(lb__path(dump, ".unfinished"), LB__OPEN | O_WRONLY | O_CREAT, 0600);
    if (dump->lock < 0) return lb__fail(dump, dump->path, strerror(errno));
    /* A writer that finished between the open and the lock has unlinked the file that is now locked. */
    if (flock(dump->lock, LOCK_EX | LOCK_NB) == 0 && fstat(dump->lock, &status) == 0 && status.st_nlink > 0) return 0;
    return lb__fail(dump, dump->folder, "another program is writing a dump here; wait for it, or use another folder");
}

static inline int lb__remove(layerbisect_dump *dump, const char *file) {
    return unlink(lb__path(dump, file)) == 0 || errno == ENOENT ? 0 : lb__fail(dump, dump->path, strerror(errno));
}

static inline int lb__remove_earlier_dump(layerbisect_dump *dump) {
    int holds_other_files = 0;
    struct dirent *entry;
    DIR *entries;
    if (lb__remove(dump, "manifest.json") != 0) return -1;
    entries = opendir(dump->folder);
    if (!entries) return lb__fail(dump, dump->folder, strerror(errno));
    while ((entry = readdir(entries)) != NULL) {
        const int kind = lb__file_kind(entry->d_name);
        if (kind == LB__TENSOR_FILE || kind == LB__PICTURE_FILE) lb__remove(dump, entry->d_name);
        else if (kind != LB__OWN_FILE) holds_other_files = 1;
    }
    closedir(entries);
    /* A folder that holds other things is the user's, and keeps its mode. */
    if (!holds_other_files && chmod(dump->folder, 0700) != 0) lb__fail(dump, dump->folder, strerror(errno));
    return dump->error[0] ? -1 : 0;
}

/* ---- Taps ---- */

/* The entry of a tap that may take such rows, or NULL after a failure. */
static inline lb__tap *lb__entry(layerbisect_dump *dump, const char *name, layerbisect_type type, size_t width) {
    lb__tap *tap;
    size_t index;
    if (dump->lock < 0) lb__fail(dump, name, "the dump is closed");
    if (strlen(name) >= sizeof tap->name || !(lb__is_tap(name) || lb__is_side_file(name))) {
        lb__fail(dump, name, "is not the name of a tap, such as ids, embed, layer.0.out or decode.argmax");
    }
    if ((size_t)type > (size_t)LAYERBISECT_I64 || width == 0) lb__fail(dump, name, "wants a type, and a width above 0");
    for (index = 0; index < dump->tap_count && !dump->error[0]; index++) {
        tap = &dump->taps[index];
        if (strcmp(tap->name, name) != 0) continue;
        if (tap->type == type && (tap->width == width || strcmp(name, "pixels") == 0)) return tap;
        lb__fail(dump, name, "these rows have another type or width than its earlier ones");
    }
    if (dump->error[0]) return NULL;
    tap = (lb__tap *)realloc(dump->taps, (dump->tap_count + 1) * sizeof *tap);
    if (!tap) {
        lb__fail(dump, name, "out of memory");
        return NULL;
    }
    dump->taps = tap;
    tap = (lb__tap *)memset(tap + dump->tap_count++, 0, sizeof *tap);
    memcpy(tap->name, name, strlen(name));
    tap->type = type;
    tap->width = width;
    return tap;
}

static inline int lb__write_tap(layerbisect_dump *dump, const lb__tap *tap, int is_new, const void *data,
                                size_t count) {
    char file[64];
    snprintf(file, sizeof file, "%.47s.%.4s", tap->name, lb__suffixes[tap->type]);
    return lb__write(dump, file, is_new, data, count * lb__sizes[tap->type]);
}

static inline int lb__write_planes(layerbisect_dump *dump, const lb__tap *tap) {
    size_t at;
    int32_t *planes = (int32_t *)malloc(3 * tap->rows * sizeof *planes);
    if (!planes) return lb__fail(dump, tap->name, "out of memory");
    for (at = 0; at < 3 * tap->rows; at++) planes[at % 3 * tap->rows + at / 3] = tap->positions[at];
    lb__write_tap(dump, tap, 1, planes, 3 * tap->rows);
    free(planes);
    return dump->error[0] ? -1 : 0;
}

static inline int lb__write_manifest(layerbisect_dump *dump) {
    const char *comma = "";
    size_t index, length, room = 128 * (dump->tap_count + 1);
    char *text = (char *)malloc(room);
    if (!text) return lb__fail(dump, "manifest.json", "out of memory");
    length = (size_t)snprintf(text, room,
                              "{\"format\": \"layerbisect-dump\", \"version\": 1, \"precision\": %s, \"shapes\": {",
                              dump->precision);
    for (index = 0; index < dump->tap_count; index++) {
        const lb__tap *tap = &dump->taps[index];
        const size_t outer = tap->positions ? 3 : tap->rows, inner = tap->positions ? tap->rows : tap->width;
        if (strcmp(tap->name, "pixels") == 0) continue; /* their shape is the reference's */
        length += (size_t)snprintf(text + length, room - length, "%s\n  \"%s\": [%zu", comma, tap->name, outer);
        length += (size_t)snprintf(text + length, room - length, tap->width == 1 ? "]" : ", %zu]", inner);
        comma = ",";
    }
    length += (size_t)snprintf(text + length, room - length, "\n}}\n");
    lb__write(dump, "manifest.json", 1, text, length);
    free(text);
    return dump->error[0] ? -1 : 0;
}

/* ---- The four calls ---- */

static inline int layerbisect_open(layerbisect_dump *dump, const char *folder, const char *precision) {
    static const char *const precisions[] = {"f32", "f16", "bf16", "q8", "int8", "fp8", "q4", NULL};
    size_t length = strlen(folder);
    memset(dump, 0, sizeof *dump);
    dump->lock = -1;
    while (length > 1 && folder[length - 1] == '/') length--; /* a trailing slash would follow a link */
    if (length >= sizeof dump->folder) return lb__fail(dump, folder, "the path is too long");
    memcpy(dump->folder, folder, length);
    if (precision && !lb__is_one_of(precision, precisions)) {
        return lb__fail(dump, precision, "is not a precision; give f32, f16, bf16, q8, int8, fp8, q4 or NULL");
    }
    if (precision) snprintf(dump->precision, sizeof dump->precision, "\"%.4s\"", precision);
    else memcpy(dump->precision, "null", 4);
    return lb__make_folder(dump) != 0 || lb__take_lock(dump) != 0 ? -1 : lb__remove_earlier_dump(dump);
}

static inline int layerbisect_append(layerbisect_dump *dump, const char *tap, layerbisect_type type, const void *values,
                                     size_t rows, size_t width) {
    const size_t known = dump->tap_count;
    const int is_integer = type == LAYERBISECT_I32 || type == LAYERBISECT_I64;
    lb__tap *entry;
    if (strcmp(lb__site(tap), "positions") == 0) lb__fail(dump, tap, "is written by layerbisect_append_positions");
    if ((strcmp(lb__site(tap), "ids") == 0 || strcmp(lb__site(tap), "argmax") == 0) && (!is_integer || width != 1)) {
        lb__fail(dump, tap, "wants integers, with a width of 1");
    }
    if (lb__matches(lb__site(tap), "layer.#.experts") && !is_integer) lb__fail(dump, tap, "wants integers");
    if (lb__matches(lb__site(tap), "layer.#.margin") && width != 1) lb__fail(dump, tap, "wants a width of 1");
    if (width > 0 && rows > SIZE_MAX / 8 / width) lb__fail(dump, tap, "rows x width overflows; is one negative?");
    entry = lb__entry(dump, tap, type, width);
    if (!entry) return -1;
    entry->rows += rows;
    return lb__write_tap(dump, entry, dump->tap_count > known, values, rows * width);
}

static inline int layerbisect_append_positions(layerbisect_dump *dump, const char *tap, const int32_t *t,
                                               const int32_t *h, const int32_t *w, size_t rows) {
    lb__tap *entry;
    int32_t *grown;
    size_t row;
    if (strcmp(lb__site(tap), "positions") != 0) lb__fail(dump, tap, "is not positions or decode.positions");
    if (rows > SIZE_MAX / 32) lb__fail(dump, tap, "the row count overflows; is it negative?");
    if (rows == 0) return dump->error[0] ? -1 : 0;
    entry = lb__entry(dump, tap, LAYERBISECT_I32, 3);
    if (!entry) return -1;
    grown = (int32_t *)realloc(entry->positions, 3 * (entry->rows + rows) * sizeof *grown);
    if (!grown) return lb__fail(dump, tap, "out of memory");
    entry->positions = grown;
    for (row = 0; row < rows; row++, entry->rows++) {
        grown[3 * entry->rows] = t[row];
        grown[3 * entry->rows + 1] = (h ? h : t)[row];
        grown[3 * entry->rows + 2] = (w ? w : t)[row];
    }
    return 0;
}

static inline int layerbisect_close(layerbisect_dump *dump) {
    size_t index;
    if (dump->lock < 0) return dump->error[0] ? -1 : 0;
    for (index = 0; index < dump->tap_count && !dump->error[0]; index++) {
        if (dump->taps[index].positions) lb__write_planes(dump, &dump->taps[index]);
    }
    if (!dump->error[0] && lb__write_manifest(dump) == 0) lb__remove(dump, ".unfinished");
    for (index = 0; index < dump->tap_count; index++) free(dump->taps[index].positions);
    free(dump->taps);
    close(dump->lock);
    dump->taps = NULL;
    dump->tap_count = 0;
    dump->lock = -1;
    return dump->error[0] ? -1 : 0;
}

#endif
