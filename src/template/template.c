#include "template/syntax.h"

/* ---- Parsing --------------------------------------------------------------------------------- */

typedef struct parse_task {
    const char *source;
    size_t size;
    template_tree *tree;
} parse_task;

static void parse(runtime *run, void *argument) {
    parse_task *task = argument;
    if (task->size > TEMPLATE_MAX_SOURCE_BYTES)
        runtime_exceed(run, TEMPLATE_MAX_SOURCE_BYTES, "bytes of source");
    task->tree = runtime_allocate(run, 1, sizeof *task->tree);
    template_build(run, template_lex(run, task->source, task->size), task->tree);
}

template_tree *template_parse(const char *source, size_t size, ingle_error *error) {
    runtime run = {.error = error, .fault = INGLE_ERROR_FORMAT};
    parse_task task = {source, size, NULL};
    if (!runtime_try(&run, parse, &task)) {
        arena_free(&run.memory);
        return NULL;
    }
    task.tree->memory = run.memory;
    return task.tree;
}

void template_free(template_tree *tree) {
    arena memory = tree ? tree->memory : (arena){0}; /* the tree lies in its own arena */
    arena_free(&memory);
}

bool template_mentions(const template_tree *tree, const char *name) {
    for (size_t i = 0; i < tree->names->count; i++)
        if (text_is(tree->names->keys[i], name))
            return true;
    return false;
}

/* ---- Variables ------------------------------------------------------------------------------- */

/* json-c keeps a float's spelling in its user data, so floats take no mark. */
static bool can_mark(const json_object *json) {
    return json && !json_object_is_type(json, json_type_double);
}

void template_mark(json_object *json, text_origin origin) {
    static text_origin marks[] = {TEXT_TRUSTED, TEXT_ASSISTANT, TEXT_USER};
    if (!can_mark(json))
        return;
    const text_origin *earlier = json_object_get_userdata(json);
    if (!earlier || *earlier < origin)
        json_object_set_userdata(json, &marks[origin], NULL);
}

static value import_float(json_object *json) {
    value number = value_float(json_object_get_double(json));
    const char *spelling = json_object_get_userdata(json);
    if (spelling && !spelling[strspn(spelling, "-0123456789")])
        number.digits = spelling;
    return number;
}

static value import_scalar(runtime *run, json_object *json) {
    switch (json_object_get_type(json)) {
    case json_type_boolean:
        return value_boolean(json_object_get_boolean(json));
    case json_type_double:
        return import_float(json);
    case json_type_int:
        if (json_object_get_uint64(json) <= INT64_MAX)
            return value_integer(json_object_get_int64(json));
        char *digits = runtime_allocate(run, 21, 1), *first = digits + 20;
        for (uint64_t rest = json_object_get_uint64(json); rest; rest /= 10)
            *--first = (char)('0' + rest % 10);
        return (value){VALUE_FLOAT, .real = json_object_get_double(json), .digits = first};
    case json_type_string:
        return text_view(json_object_get_string(json), (size_t)json_object_get_string_len(json),
                         TEXT_USER);
    default:
        return value_of(VALUE_NONE);
    }
}

/* Strings stay in the JSON's own memory. */
static value import(runtime *run, json_object *json, text_origin origin) {
    const text_origin *mark = can_mark(json) ? json_object_get_userdata(json) : NULL;
    origin = mark ? *mark : origin;
    value result;
    runtime_enter(run);
    if (json_object_is_type(json, json_type_array)) {
        result = value_of(VALUE_LIST);
        for (size_t i = 0; i < json_length(json); i++)
            list_add(run, &result, import(run, json_object_array_get_idx(json, i), origin));
    } else if (json_object_is_type(json, json_type_object)) {
        result = value_dict(dict_new(run));
        json_object_iter member;
        json_object_object_foreachC(json, member) {
            dict_set(run, result.dict, text_view(member.key, strlen(member.key), origin),
                     import(run, member.val, origin));
        }
    } else {
        result = import_scalar(run, json);
    }
    runtime_leave(run);
    result.origin = origin;
    return result;
}

static value import_global(runtime *run, json_object *variables, value name) {
    json_object *json;
    if (json_object_object_get_ex(variables, text_terminated(run, name), &json))
        return import(run, json, TEXT_USER);
    const builtin *function = builtin_find(builtin_functions, name);
    return function ? (value){.kind = VALUE_FUNCTION, .builtin = function}
                    : value_undefined(name, "is undefined");
}

/* ---- Rendering ------------------------------------------------------------------------------- */

typedef struct render_task {
    const template_tree *tree;
    json_object *variables;
    value output;
} render_task;

static void render(runtime *run, void *argument) {
    render_task *task = argument;
    const dict *names = task->tree->names;
    run->globals = runtime_allocate(run, names->count, sizeof *run->globals);
    for (size_t i = 0; i < names->count; i++)
        run->globals[i] = import_global(run, task->variables, names->keys[i]);
    task->output = template_execute(run, task->tree->body);
}

bool template_render(const template_tree *tree, json_object *variables, buffer *text,
                     buffer *origins, ingle_error *error) {
    runtime run = {.error = error, .fault = INGLE_ERROR_TEMPLATE};
    render_task task = {.tree = tree, .variables = variables};
    bool ok = runtime_try(&run, render, &task);
    if (ok) {
        value output = task.output;
        buffer_add(text, output.text, output.size);
        char *marks = buffer_extend(origins, output.size);
        for (size_t at = 0; marks && at < output.size; at++)
            marks[at] = (char)text_origin_at(output, at);
        ok = (!text->failed && marks) || error_memory(error);
    }
    arena_free(&run.memory);
    return ok;
}
