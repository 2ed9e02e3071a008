#include "server/page.h"

#include "base/embedded.h"
#include "base/memory.h"

extern const embedded_file page_files[];

/* The page may load its own files and call its own server. No string can become markup or code. */
static const char policy[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

static const char *content_type(const char *name) {
    static const char *const types[][2] = {{".css", "text/css; charset=utf-8"},
                                           {".js", "text/javascript; charset=utf-8"},
                                           {".svg", "image/svg+xml"}};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (string_ends_with(name, types[i][0]))
            return types[i][1];
    return "text/html; charset=utf-8";
}

bool page_reply(httpd_connection *connection, failure *problem) {
    static const char folder[] = "/page/";
    const char *path = httpd_path(connection);
    bool is_in_folder = string_starts_with(path, folder);
    const embedded_file *file =
        embedded_find(page_files, is_in_folder ? path + strlen(folder) : "index.html");
    /* The page's own links would miss from inside the folder. */
    if (!file || (is_in_folder && string_ends_with(path, ".html")))
        return failure_set(problem, 404, "not_found", "there is no file %.200s; the page is at /",
                           path);
    buffer body = {0};
    buffer_add(&body, file->bytes, file->size);
    if (body.failed)
        return failure_memory(problem);
    httpd_add_header(connection, "Content-Security-Policy", policy);
    httpd_add_header(connection, "Cross-Origin-Opener-Policy", "same-origin");
    httpd_add_header(connection, "Referrer-Policy", "same-origin");
    httpd_add_header(connection, "Cache-Control", "no-cache");
    httpd_reply(connection, 200, content_type(file->name), &body);
    return true;
}
