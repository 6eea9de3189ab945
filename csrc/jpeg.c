#include "jpeg.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

/* So that the build needs no header, these declare the start of libjpeg's public structures. The library itself checks
   the version and the size. */
enum { GREY = 1, RGB = 2, YCBCR = 3, RGBX = 7 };

typedef struct decoder decoder;

typedef struct {
    void (*error_exit)(decoder *);
    void (*emit_message)(decoder *, int level);
    char rest[512];
} error_manager;

typedef struct {
    const uint8_t *next;
    size_t left;
} source_manager;

struct decoder {
    error_manager *errors;
    void *memory, *progress;
    jmp_buf *escape; /* client_data */
    int is_decompressor, state;
    source_manager *source;
    unsigned width, height;
    int components, colour_space, out_colour_space;
    char unused[244];
    int coding[3]; /* whether it is progressive, and arithmetic; version 80 has a field before them */
    char rest[512];
};

struct lp_jpeg {
    int version;
    size_t size;
    error_manager *(*std_error)(error_manager *);
    void (*CreateDecompress)(decoder *, int version, size_t size);
    void (*destroy_decompress)(decoder *);
    void (*mem_src)(decoder *, const uint8_t *, unsigned long);
    int (*read_header)(decoder *, int require_image);
    int (*has_multiple_scans)(decoder *);
    int (*start_decompress)(decoder *);
    void (*crop_scanline)(decoder *, unsigned *left, unsigned *width);
    unsigned (*skip_scanlines)(decoder *, unsigned count);
    unsigned (*read_scanlines)(decoder *, uint8_t **rows, unsigned most);
};

#define NARROWEST 16 /* the library upsamples a narrower crop in another way than the whole image */
#define ROWS_AT_ONCE 16

static void give_up(decoder *self) { longjmp(*self->escape, 1); }

static void give_up_on_warning(decoder *self, int level) {
    if (level < 0)
        give_up(self);
}

typedef struct {
    decoder decoder;
    error_manager errors;
    const lp_jpeg *library;
    const uint8_t *file;
    size_t size;
    int width, height;
    lp_pixels *pixels;
    void *memory;
} job;

/* Runs `action` on a new decoder. Any error or warning of the library's makes it false. */
static bool guarded(job *job, bool (*action)(void *)) {
    jmp_buf escape;
    volatile bool done = false;
    job->decoder.errors = job->library->std_error(&job->errors);
    job->decoder.escape = &escape;
    job->errors.error_exit = give_up;
    job->errors.emit_message = give_up_on_warning;
    if (!setjmp(escape)) {
        job->library->CreateDecompress(&job->decoder, job->library->version, job->library->size);
        done = !action || action(job);
    }
    job->library->destroy_decompress(&job->decoder);
    return done;
}

lp_jpeg *lp_find_jpeg(const char *path) {
    static const int versions[][2] = {{62, 632}, {80, 656}};
    lp_jpeg found, *result;
    void *handle = sizeof(void *) == 8 ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
#define FIND(name) (*(void **)&found.name = dlsym(handle, "jpeg_" #name))
    if (!(handle && FIND(std_error) && FIND(CreateDecompress) && FIND(destroy_decompress) && FIND(mem_src) &&
          FIND(read_header) && FIND(has_multiple_scans) && FIND(start_decompress) && FIND(crop_scanline) &&
          FIND(skip_scanlines) && FIND(read_scanlines)))
        return NULL;
    for (size_t i = 0; i < sizeof versions / sizeof *versions; i++) {
        found.version = versions[i][0], found.size = versions[i][1];
        if (guarded(&(job){.library = &found}, NULL) && (result = malloc(sizeof found)))
            return memcpy(result, &found, sizeof found);
    }
    return NULL;
}

/* We stop below the crop, but Pillow raises if the data ends early there or holds a marker that doesn't belong. */
static bool runs_to_its_end(const uint8_t *at, const uint8_t *end) {
    while ((at = memchr(at, 0xFF, end - at)) && at + 1 < end) {
        bool is_data = at[1] == 0, is_restart = (at[1] & 0xF8) == 0xD0;
        if (!is_data && !is_restart)
            return at[1] == 0xD9;
        at += 2;
    }
    return false;
}

static bool start(job *job, bool takes_several_scans) {
    const lp_jpeg *library = job->library;
    decoder *self = &job->decoder;
    library->mem_src(self, job->file, job->size);
    library->read_header(self, true);
    if ((int)self->width != job->width || (int)self->height != job->height || self->colour_space < GREY ||
        self->colour_space > YCBCR || self->coding[library->version >= 80 ? 2 : 1])
        return false;
    if (library->has_multiple_scans(self) ? !takes_several_scans : !runs_to_its_end(self->source->next, job->file + job->size))
        return false;
    self->out_colour_space = RGBX;
    library->start_decompress(self);
    return true;
}

static bool examine(void *argument) { return start(argument, false); }

static bool decode(void *argument) {
    job *job = argument;
    const lp_jpeg *library = job->library;
    decoder *self = &job->decoder;
    lp_pixels *pixels = job->pixels;
    if (!start(job, true))
        return false;
    /* Several scans have all been read. The smoothing of unfinished ones looks far beyond a crop. */
    const bool whole = library->has_multiple_scans(self);

    /* Upsampling a colour channel takes a neighbour on either side. */
    int begin = pixels->left - 1, end = pixels->left + pixels->width + 1;
    if (end - begin < NARROWEST)
        begin -= NARROWEST, end += NARROWEST;
    unsigned left = whole || begin < 0 ? 0 : begin, width = (whole || end > job->width ? job->width : end) - left;
    if (width < self->width)
        library->crop_scanline(self, &left, &width);
    if (whole)
        pixels->height += pixels->top, pixels->top = 0;

    /* The library writes past the cache where a row starts at a multiple of 16, so none does. */
    const int64_t row = (4 * (int64_t)width + 31) & -32;
    if (!(job->memory = malloc(row * pixels->height + 4)))
        return false;
    *pixels = (lp_pixels){(uint8_t *)job->memory + 4, row, 4, 1, left, pixels->top, width, pixels->height, true};
    if (pixels->top && library->skip_scanlines(self, pixels->top) != (unsigned)pixels->top)
        return false;
    for (int y = 0, got; y < pixels->height; y += got) {
        uint8_t *rows[ROWS_AT_ONCE];
        int count = pixels->height - y < ROWS_AT_ONCE ? pixels->height - y : ROWS_AT_ONCE;
        for (int i = 0; i < count; i++)
            rows[i] = pixels->data + (y + i) * row;
        if (!(got = library->read_scanlines(self, rows, count)))
            return false;
    }
    return true;
}

bool lp_is_sound_jpeg(const lp_jpeg *library, const uint8_t *file, size_t size, int width, int height) {
    return guarded(&(job){.library = library, .file = file, .size = size, .width = width, .height = height}, examine);
}

void *lp_decode_jpeg(const lp_jpeg *library, const uint8_t *file, size_t size, int width, int height, lp_pixels *pixels) {
    job job = {.library = library, .file = file, .size = size, .width = width, .height = height, .pixels = pixels};
    if (guarded(&job, decode))
        return job.memory;
    free(job.memory);
    return NULL;
}
