#include "cli/key_tables.h"

#include "base/memory.h"
#include "base/utf8.h"
#include "cli/console.h"
#include "server/fields.h"
#include "server/key_settings.h"

#include <string.h>

enum { MAX_COLUMNS = 8 };

static int width_of(const char *text, size_t size) {
    int width = 0;
    for (size_t at = 0; at < size;) {
        uint32_t code = '?';
        int step = utf8_decode(text + at, size - at, &code);
        width = console_advance(width, code);
        at += (size_t)MAX(step, 1);
    }
    return width;
}

/* Each cell ends in a tab, or the last of a line in a newline. `sides` has a < or a > for each. */
static void print_table(buffer *cells, const char *sides) {
    int widths[MAX_COLUMNS] = {0};
    size_t columns = strlen(sides);
    for (int prints = 0; prints < 2; prints++) {
        const char *cell = buffer_string(cells);
        for (size_t column = 0; *cell; column = (column + 1) % columns) {
            size_t size = strcspn(cell, "\t\n");
            int width = width_of(cell, size);
            widths[column] = MAX(widths[column], width);
            int gap = widths[column] - width, before = sides[column] == '>' ? gap : 0;
            bool is_last = column + 1 == columns;
            if (prints)
                console_print(CONSOLE_OUT, "%*s%.*s%*s", before, "", (int)size, cell,
                              is_last ? 0 : gap - before + 2, is_last ? "\n" : "");
            cell += size + (cell[size] != '\0');
        }
    }
    buffer_free(cells);
}

static const char *text_of(const json_object *row, const char *name) {
    const char *text = json_object_get_string(json_get(row, name));
    return text ? text : "-";
}

static short_string time_of(const json_object *row, const char *name) {
    json_object *seconds = json_get(row, name);
    return seconds ? keys_format_time(json_object_get_int64(seconds)) : (short_string){"never"};
}

/* As the flags that would set them. */
static void add_settings(buffer *cells, const json_object *key) {
    size_t start = cells->size;
    if (json_object_get_boolean(json_get(key, "admin")))
        buffer_add_string(cells, "admin ");
    if (json_get(key, "expires_at"))
        buffer_add_format(cells, "expires=%s ", time_of(key, "expires_at").text);
    for (size_t i = 0; i < LIMIT_COUNT; i++) {
        if (!json_get(key, key_limit_names[i]))
            continue;
        for (const char *at = key_limit_names[i]; *at; at++)
            buffer_add(cells, *at == '_' ? "-" : at, 1);
        buffer_add_format(cells, "=%s ", text_of(key, key_limit_names[i]));
    }
    json_object *models = json_get(key, "models");
    for (size_t i = 0; i < json_length(models); i++)
        buffer_add_format(cells, "%s%s%c", i ? "" : "models=",
                          json_object_get_string(json_object_array_get_idx(models, i)),
                          i + 1 < json_length(models) ? ',' : ' ');
    if (cells->size > start)
        buffer_truncate(cells, cells->size - 1);
    else
        buffer_add_byte(cells, '-');
}

void key_tables_keys(json_object *keys) {
    bool is_one = json_object_is_type(keys, json_type_object);
    if (!is_one && json_length(keys) == 0) {
        console_note(STYLE_PLAIN, "No keys yet. `ingle keys create NAME` makes one.");
        return;
    }
    buffer cells = {0};
    buffer_add_string(&cells, "NAME\tID\tKEY\tSTATUS\tLAST USED\tSETTINGS\n");
    for (size_t i = 0; i < (is_one ? 1 : json_length(keys)); i++) {
        const json_object *key = is_one ? keys : json_object_array_get_idx(keys, i);
        buffer_add_format(&cells, "%s\t%s\t%s...\t%s\t%.10s\t", text_of(key, "name"),
                          text_of(key, "id"), text_of(key, "hint"), text_of(key, "status"),
                          time_of(key, "last_used_at").text);
        add_settings(&cells, key);
        buffer_add_byte(&cells, '\n');
    }
    print_table(&cells, "<<<<<<");
}

static const char *const counts[] = {"requests", "prompt_tokens", "cached_tokens",
                                     "generated_tokens", "total_tokens"};

static int compare_keys(const void *left, const void *right) {
    const json_object *one = *(json_object *const *)left, *other = *(json_object *const *)right;
    int order = strcmp(text_of(one, "name"), text_of(other, "name"));
    return order ? order : strcmp(text_of(one, "id"), text_of(other, "id"));
}

void key_tables_usage(json_object *usage, bool by_day) {
    json_object *rows = json_get(usage, "data");
    console_note(STYLE_PLAIN, "%s from %s to %s, in UTC.", json_length(rows) ? "Usage" : "No usage",
                 text_of(usage, "from"), text_of(usage, "to"));
    if (json_length(rows) == 0)
        return;
    if (!by_day)
        json_object_array_sort(rows, compare_keys);
    buffer cells = {0};
    buffer_add_format(&cells, "%s\tID\tREQUESTS\tPROMPT\tCACHED\tGENERATED\tTOKENS\n",
                      by_day ? "DAY" : "NAME");
    long long sums[COUNT_OF(counts)] = {0};
    for (size_t i = 0; i < json_length(rows); i++) {
        json_object *row = json_object_array_get_idx(rows, i);
        json_object *next = json_object_array_get_idx(rows, i + 1);
        for (size_t c = 0; c < COUNT_OF(counts); c++)
            sums[c] += json_object_get_int64(json_get(row, counts[c]));
        if (!by_day && next && compare_keys(&row, &next) == 0)
            continue;
        buffer_add_format(&cells, "%s\t%s\t%lld\t%lld\t%lld\t%lld\t%lld\n",
                          text_of(row, by_day ? "day" : "name"), text_of(row, "id"), sums[0],
                          sums[1], sums[2], sums[3], sums[4]);
        memset(sums, 0, sizeof sums);
    }
    print_table(&cells, "<<>>>>>");
}

void key_tables_audit(json_object *entries) {
    buffer cells = {0};
    buffer_add_string(&cells, "TIME\tBY\tACTION\tNAME\tID\tCHANGES\n");
    for (size_t i = 0; i < json_length(entries); i++) {
        const json_object *entry = json_object_array_get_idx(entries, i);
        const char *changes = field_json(json_get(entry, "changes"));
        buffer_add_format(&cells, "%s\t%s\t%s\t%s\t%s\t%s\n", time_of(entry, "time").text,
                          text_of(entry, "actor"), text_of(entry, "action"), text_of(entry, "name"),
                          text_of(entry, "id"),
                          changes && strcmp(changes, "{}") != 0 ? changes : "-");
    }
    print_table(&cells, "<<<<<<");
}
