#include "cli/typed_path.h"

#include "base/file.h"
#include "base/memory.h"

#include <ctype.h>
#include <curl/curl.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define SCHEME "file://"

/* Takes a shell's quoting off a text, a byte at a time. */
typedef struct reader {
    const char *text;
    size_t at, size; /* of what it has read, and of `plain` */
    char quote;      /* that is open */
    bool has_quotes; /* it began with one. Otherwise an apostrophe is part of the name */
    typed_path plain;
} reader;

static void start(reader *self, const char *text) {
    self->text = text;
    self->at = self->size = 0;
    self->quote = self->plain.text[0] = '\0';
    self->has_quotes = *text == '\'' || *text == '"';
}

static bool advance(reader *self) {
    char byte = self->text[self->at];
    if (!byte || byte == '\n' || self->size + 1 == sizeof self->plain.text)
        return false;
    char next = self->text[++self->at];
    if (self->quote ? byte == self->quote : self->has_quotes && (byte == '\'' || byte == '"')) {
        self->quote = self->quote ? '\0' : byte;
        return true;
    }
    if (byte == '\\' && next && (!self->quote || (self->quote == '"' && strchr("\"\\$`", next))))
        byte = self->text[self->at++];
    self->plain.text[self->size++] = byte;
    self->plain.text[self->size] = '\0';
    return true;
}

static bool is_before(const reader *self, const char *bytes) {
    return !self->quote && strchr(bytes, self->text[self->at]);
}

static bool has_scheme(const char *text) {
    return strncasecmp(text, SCHEME, strlen(SCHEME)) == 0;
}

static void resolve(const reader *self, typed_path *path) {
    const char *text = self->plain.text, *home = getenv("HOME");
    const char *url_path = has_scheme(text) ? strchr(text + strlen(SCHEME), '/') : NULL;
    char *unescaped = url_path ? curl_easy_unescape(NULL, url_path, 0, NULL) : NULL;
    bool is_at_home = home && string_starts_with(text, "~/");
    if (snprintf(path->text, sizeof path->text, "%s%s", is_at_home ? home : "",
                 unescaped ? unescaped : text + is_at_home) >= (int)sizeof path->text)
        path->text[0] = '\0';
    curl_free(unescaped);
}

static bool has_ending(const char *path, const char *const *endings) {
    const char *dot = strrchr(path, '.');
    while (dot && *endings && strcasecmp(dot, *endings) != 0)
        endings++;
    return dot && *endings;
}

bool typed_path_has_audio_name(const char *path) {
    static const char *const endings[] = {".wav", ".flac", ".ogg",  ".oga",  ".opus", ".mp3",
                                          ".m4a", ".aac",  ".aiff", ".webm", NULL};
    return has_ending(path, endings);
}

bool typed_path_has_media_name(const char *path) {
    static const char *const endings[] = {".png", ".jpg",  ".jpeg", ".jfif", ".webp",
                                          ".gif", ".bmp",  ".heic", ".heif", ".avif",
                                          ".tif", ".tiff", NULL};
    return has_ending(path, endings) || typed_path_has_audio_name(path);
}

size_t typed_path_read(const char *text, typed_path *path) {
    reader self;
    size_t size = 0;
    for (start(&self, text); advance(&self);) {
        if (!is_before(&self, " \t\n"))
            continue;
        typed_path longer;
        resolve(&self, &longer);
        if (!size || file_exists(longer.text)) {
            *path = longer;
            size = self.at;
        }
    }
    if (!size)
        resolve(&self, path);
    return size ? size : self.at;
}

void typed_path_read_all(const char *text, typed_path *path) {
    reader self;
    for (start(&self, text); advance(&self);)
        continue;
    resolve(&self, path);
}

static bool begins_path(const char *text) {
    text += *text == '\'' || *text == '"';
    return *text == '/' || string_starts_with(text, "~/") || string_starts_with(text, "./") ||
           string_starts_with(text, "../") || has_scheme(text);
}

/* A terminal puts no space before the path, so one in quotes, or a URL, may follow anything. */
static bool may_begin(const char *text, size_t at) {
    return begins_path(text + at) &&
           (at == 0 || strchr(" \t\n(?!,", text[at - 1]) || (unsigned char)text[at - 1] > 0x7F ||
            (text[at - 1] == ':' && text[at + 1] != '/') ||
            (text[at - 1] != '`' && (strchr("'\"", text[at]) || has_scheme(text + at))));
}

size_t typed_path_find(const char *text, size_t at, bool (*is_wanted)(const char *path),
                       typed_path *path) {
    if (!may_begin(text, at))
        return 0;
    reader self;
    bool is_first_word = true;
    for (start(&self, text + at); advance(&self);) {
        const char *next = self.text + self.at;
        bool ends_word = is_before(&self, " \t\n");
        bool may_end = !self.quote && !isalnum((unsigned char)*next) &&
                       !(*next == '.' && isalnum((unsigned char)next[1]));
        if ((ends_word && is_first_word) ||
            (may_end && typed_path_has_media_name(self.plain.text))) {
            resolve(&self, path);
            if (is_wanted(path->text))
                return self.at;
        }
        is_first_word &= !ends_word;
        /* So that a text full of paths is read once, and not once for each. */
        if (!self.quote && *next && !is_first_word && may_begin(text, at + self.at))
            break;
    }
    return 0;
}
