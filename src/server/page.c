#include "server/page.h"

#include "base/embedded.h"
#include "base/memory.h"

extern const embedded_file page_files[], page_libraries[];
extern const char page_libraries_tag[];

/* The page may load its own files, call its own server and show the images that it holds. No string
 * can become markup or code, but for the addresses of its own workers. */
static const char policy[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; "
    "img-src 'self' blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types workers";

static const char *content_type(const char *name) {
    static const char *const types[][2] = {{".css", "text/css; charset=utf-8"},
                                           {".js", "text/javascript; charset=utf-8"},
                                           {".svg", "image/svg+xml"},
                                           {".txt", "text/plain; charset=utf-8"},
                                           {".woff2", "font/woff2"}};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (string_ends_with(name, types[i][0]))
            return types[i][1];
    return "text/html; charset=utf-8";
}

bool page_reply(httpd_connection *connection, failure *problem) {
    static const char folder[] = "/page/", libraries[] = "/page/lib/";
    const char *path = httpd_path(connection);
    bool is_in_folder = string_starts_with(path, folder);
    bool is_library = string_starts_with(path, libraries);
    const embedded_file *file =
        is_library ? embedded_find(page_libraries, path + strlen(libraries))
                   : embedded_find(page_files, is_in_folder ? path + strlen(folder) : "index.html");
    /* The page's own links would miss from inside the folder. */
    if (!file || (is_in_folder && string_ends_with(path, ".html")))
        return failure_set(problem, 404, "not_found", "there is no file %.200s; the page is at /",
                           path);
    const char *held = httpd_header(connection, "If-None-Match");
    bool is_held = is_library && held && strstr(held, page_libraries_tag);
    buffer body = {0};
    buffer_add(&body, file->bytes, is_held ? 0 : file->size);
    if (body.failed)
        return failure_memory(problem);
    httpd_add_header(connection, "Content-Security-Policy", policy);
    httpd_add_header(connection, "Cross-Origin-Opener-Policy", "same-origin");
    httpd_add_header(connection, "Referrer-Policy", "same-origin");
    httpd_add_header(connection, "Cache-Control", "no-cache");
    if (is_library)
        httpd_add_header(connection, "ETag", page_libraries_tag);
    httpd_reply(connection, is_held ? 304 : 200, content_type(file->name), &body);
    return true;
}
