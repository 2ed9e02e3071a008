/* Walking the tree. */
#include "template/syntax.h"

typedef struct binding {
    int name;
    value content;
    struct binding *next;
} binding;

/* The variables of one pass of a loop, one call or one block. NULL is the top level, whose
 * variables are run->globals. Closed scopes are reused, so loops take no memory. */
typedef struct scope {
    binding *bindings;
    struct scope *parent;
    bool kept; /* something may still refer to it after it closes */
} scope;

typedef struct loop {
    const node *statement;
    scope *outer;
    value candidates; /* for the loop's `if`, which is tested as late as possible */
    size_t tested;
    value items;
    size_t index;
    int depth;
    value last_change; /* the arguments of the latest loop.changed() */
} loop;

typedef enum flow { FLOW_NEXT, FLOW_BREAK, FLOW_CONTINUE } flow;

static value evaluate(runtime *run, scope *names, const node *expression);
static flow execute(runtime *run, scope *names, const node *body, value *output);

/* ---- Variables ------------------------------------------------------------------------------- */

static scope *scope_open(runtime *run, scope *parent) {
    scope *opened = run->spare_scopes;
    if (opened)
        run->spare_scopes = opened->parent;
    else
        opened = runtime_allocate(run, 1, sizeof *opened);
    *opened = (scope){.parent = parent};
    return opened;
}

static void scope_close(runtime *run, scope *closed) {
    if (closed->kept)
        return;
    while (closed->bindings) {
        binding *freed = closed->bindings;
        closed->bindings = freed->next;
        freed->next = run->spare_bindings;
        run->spare_bindings = freed;
    }
    closed->parent = run->spare_scopes;
    run->spare_scopes = closed;
}

static scope *scope_keep(scope *names) {
    for (scope *at = names; at && !at->kept; at = at->parent)
        at->kept = true;
    return names;
}

/* In this scope alone; NULL if the name is not bound there. */
static value *scope_find(runtime *run, scope *names, int name) {
    size_t passed = 0;
    binding *at = names->bindings;
    for (; at && at->name != name; at = at->next)
        passed++;
    runtime_spend(run, passed / 4);
    return at ? &at->content : NULL;
}

static void scope_set(runtime *run, scope *names, int name, value content) {
    value *place = names ? scope_find(run, names, name) : &run->globals[name];
    if (!names || place) {
        *place = content;
        return;
    }
    binding *added = run->spare_bindings;
    if (added)
        run->spare_bindings = added->next;
    else
        added = runtime_allocate(run, 1, sizeof *added);
    *added = (binding){name, content, names->bindings};
    names->bindings = added;
}

static value look_up(runtime *run, scope *names, int name) {
    for (; names; names = names->parent) {
        const value *found = scope_find(run, names, name);
        if (found)
            return *found;
    }
    return run->globals[name];
}

static void assign(runtime *run, scope *names, const node *target, value content) {
    if (target->kind == NODE_NAME) {
        scope_set(run, names, target->name, content);
    } else if (target->kind == NODE_ATTRIBUTE) {
        value object = evaluate(run, names, target->left);
        if (object.kind != VALUE_NAMESPACE)
            value_reject(run, object, "a namespace to assign into");
        dict_set(run, object.dict, target->constant, content);
    } else {
        value items = value_items(run, content);
        size_t count = 0;
        for (const node *part = target->list; part; part = part->next, count++)
            if (count < items.size)
                assign(run, names, part, list_at(items, count));
        if (count != items.size)
            runtime_fail(run, "cannot unpack %u values into %zu names", items.size, count);
        runtime_spend(run, count);
    }
}

/* ---- Loops ----------------------------------------------------------------------------------- */

/* Whether the loop has an item at this index. */
static bool loop_reaches(runtime *run, loop *state, size_t index) {
    while (index >= state->items.size && state->tested < state->candidates.size) {
        value candidate = list_at(state->candidates, state->tested++);
        scope *names = scope_open(run, state->outer);
        assign(run, names, state->statement->left, candidate);
        if (value_truth(evaluate(run, names, state->statement->condition)))
            list_add(run, &state->items, candidate);
        scope_close(run, names);
    }
    return index < state->items.size;
}

static value loop_cycle(runtime *run, const call *given) {
    if (!given->positional.size)
        runtime_fail(run, "loop.cycle needs something to cycle through");
    return given->positional.items[given->self.loop->index % given->positional.size];
}

static value loop_changed(runtime *run, const call *given) {
    loop *state = given->self.loop;
    if (value_equal(run, state->last_change, given->positional))
        return value_boolean(false);
    state->last_change = value_of(VALUE_TUPLE);
    list_extend(run, &state->last_change, given->positional);
    return value_boolean(true);
}

value loop_attribute(runtime *run, loop *state, value name) {
    static const builtin methods[] = {
        {"cycle", loop_cycle, "*"}, {"changed", loop_changed, "*"}, {NULL}};
    size_t index = state->index;
    if (text_is(name, "index0") || text_is(name, "index"))
        return value_integer((int64_t)index + text_is(name, "index"));
    if (text_is(name, "first"))
        return value_boolean(index == 0);
    if (text_is(name, "last"))
        return value_boolean(!loop_reaches(run, state, index + 1));
    if (text_is(name, "previtem") && index > 0)
        return list_at(state->items, index - 1);
    if (text_is(name, "nextitem") && loop_reaches(run, state, index + 1))
        return list_at(state->items, index + 1);
    if (text_is(name, "depth0") || text_is(name, "depth"))
        return value_integer(state->depth + text_is(name, "depth"));
    if (text_is(name, "length") || text_is(name, "revindex") || text_is(name, "revindex0")) {
        loop_reaches(run, state, SIZE_MAX);
        size_t passed = text_is(name, "length") ? 0 : index + text_is(name, "revindex0");
        return value_integer((int64_t)(state->items.size - passed));
    }
    const builtin *method = builtin_find(methods, name);
    return method ? builtin_bind(run, method, (value){.kind = VALUE_LOOP, .loop = state})
                  : value_of(VALUE_MISSING);
}

static flow execute_scoped(runtime *run, scope *outer, const node *body, value *output) {
    scope *names = scope_open(run, outer);
    flow result = execute(run, names, body, output);
    scope_close(run, names);
    return result;
}

static flow run_loop(runtime *run, scope *outer, const node *statement, value iterable, int depth,
                     value *output) {
    loop *state = runtime_allocate(run, 1, sizeof *state);
    *state = (loop){.statement = statement, .items = value_of(VALUE_LIST), .depth = depth};
    *(statement->condition ? &state->candidates : &state->items) = value_items(run, iterable);
    if (statement->condition || statement->recursive)
        state->outer = scope_keep(outer);
    /* As in Jinja, `else` runs unless some pass reached the end of the body. */
    bool completed = false;
    flow result = FLOW_NEXT;
    for (size_t index = 0; result != FLOW_BREAK && loop_reaches(run, state, index); index++) {
        scope *names = scope_open(run, outer);
        runtime_spend(run, 3);
        state->index = index;
        scope_set(run, names, NAME_LOOP, (value){.kind = VALUE_LOOP, .loop = state});
        assign(run, names, statement->left, list_at(state->items, index));
        result = execute(run, names, statement->body, output);
        completed |= result == FLOW_NEXT;
        scope_close(run, names);
    }
    return completed ? FLOW_NEXT : execute_scoped(run, outer, statement->list, output);
}

/* ---- Calls ----------------------------------------------------------------------------------- */

/* Binds what no parameter took to `varargs`, `kwargs` and `caller`, if the macro uses them. */
static void bind_rest(runtime *run, scope *names, const node *macro, const call *given,
                      size_t parameter_count) {
    value extra = value_of(VALUE_TUPLE);
    for (size_t i = parameter_count; i < given->positional.size; i++)
        list_add(run, &extra, given->positional.items[i]);
    if (macro->mentions & 1u << NAME_VARARGS)
        scope_set(run, names, NAME_VARARGS, extra);
    else if (extra.size)
        runtime_fail(run, "'%.*s' takes at most %zu arguments", TEXT_QUOTE(macro->constant),
                     parameter_count);
    dict *unclaimed = macro->mentions & 1u << NAME_KWARGS ? dict_new(run) : NULL;
    if (unclaimed)
        scope_set(run, names, NAME_KWARGS, value_dict(unclaimed));
    if (macro->mentions & 1u << NAME_CALLER)
        scope_set(run, names, NAME_CALLER, value_undefined(text_of("caller"), "is undefined"));
    for (size_t i = 0; given->keywords && i < given->keywords->count; i++) {
        value key = given->keywords->keys[i], content = given->keywords->values[i];
        if (content.kind == VALUE_MISSING)
            continue;
        if (text_is(key, "caller") && macro->mentions & 1u << NAME_CALLER)
            scope_set(run, names, NAME_CALLER, content);
        else if (unclaimed)
            dict_set(run, unclaimed, key, content);
        else
            runtime_fail(run, "'%.*s' cannot take the argument '%.*s'", TEXT_QUOTE(macro->constant),
                         TEXT_QUOTE(key));
    }
}

static value call_macro(runtime *run, value callee, const call *given) {
    static const char omitted[] = "is used before it has its default";
    const node *macro = callee.macro;
    scope *names = scope_open(run, callee.scope);
    size_t count = 0;
    for (const node *parameter = macro->list; parameter; parameter = parameter->next, count++) {
        value *keyword =
            given->keywords ? dict_find(run, given->keywords, parameter->constant) : NULL;
        value content = value_undefined(parameter->constant,
                                        parameter->left ? omitted : "was not passed to the macro");
        if (count < given->positional.size) {
            content = given->positional.items[count];
        } else if (keyword && keyword->kind != VALUE_MISSING) {
            content = *keyword;
            *keyword = value_of(VALUE_MISSING);
        }
        scope_set(run, names, parameter->name, content);
    }
    bind_rest(run, names, macro, given, count);
    for (const node *parameter = macro->list; parameter; parameter = parameter->next) {
        const value *bound = scope_find(run, names, parameter->name);
        if (parameter->left && bound->kind == VALUE_UNDEFINED && bound->complaint == omitted)
            scope_set(run, names, parameter->name, evaluate(run, names, parameter->left));
    }
    value output = text_of("");
    execute(run, names, macro->body, &output);
    scope_close(run, names);
    return output;
}

static value call_value(runtime *run, value callee, call *given) {
    if (callee.kind == VALUE_MACRO)
        return call_macro(run, callee, given);
    if (callee.kind == VALUE_FUNCTION) {
        given->self = callee.self ? *callee.self : callee;
        return builtin_call(run, callee.builtin, given);
    }
    if (callee.kind != VALUE_LOOP || !callee.loop->statement->recursive ||
        given->positional.size != 1)
        value_reject(run, callee, "something that can be called");
    value output = text_of("");
    run_loop(run, callee.loop->outer, callee.loop->statement, given->positional.items[0],
             callee.loop->depth + 1, &output);
    return output;
}

static void add_keyword(runtime *run, call *given, value key, value content) {
    if (!given->keywords)
        given->keywords = dict_new(run);
    dict_set(run, given->keywords, value_need_string(run, key), content);
}

/* A call, a filter or a test. Kept out of line so that its frame is on the stack only for these. */
__attribute__((noinline)) static value evaluate_call(runtime *run, scope *names, const node *at) {
    value few[2]; /* most calls need no other room for their arguments */
    call given = {.self = evaluate(run, names, at->left),
                  .positional = {.kind = VALUE_TUPLE, .items = few}};
    for (const node *argument = at->list; argument; argument = argument->next) {
        bool wrapped = argument->kind == NODE_KEYWORD || argument->kind == NODE_SPREAD;
        value content = evaluate(run, names, wrapped ? argument->left : argument);
        if (argument->kind == NODE_KEYWORD) {
            add_keyword(run, &given, argument->constant, content);
        } else if (wrapped && argument->operation == OPERATOR_POWER) {
            const dict *entries = value_need_dict(run, content);
            for (size_t i = 0; i < entries->count; i++)
                add_keyword(run, &given, entries->keys[i], entries->values[i]);
        } else if (wrapped) {
            list_extend(run, &given.positional, content);
        } else if (given.positional.items == few && given.positional.size < COUNT_OF(few)) {
            few[given.positional.size++] = content;
        } else {
            list_add(run, &given.positional, content);
        }
    }
    if (at->body)
        add_keyword(run, &given, at->body->constant, evaluate(run, names, at->body));
    run->line = at->line;
    if (at->kind == NODE_CALL)
        return call_value(run, given.self, &given);
    if (!at->builtin)
        runtime_fail(run, "there is no %s named '%.*s'", at->kind == NODE_TEST ? "test" : "filter",
                     TEXT_QUOTE(at->constant));
    return builtin_call(run, at->builtin, &given);
}

/* ---- Expressions ----------------------------------------------------------------------------- */

static value evaluate_list(runtime *run, scope *names, const node *item, value_kind kind) {
    value list = value_of(kind);
    for (; item; item = item->next)
        list_add(run, &list, evaluate(run, names, item));
    return list;
}

static value evaluate_dict(runtime *run, scope *names, const node *key) {
    dict *entries = dict_new(run);
    for (; key; key = key->next->next) {
        value name = evaluate(run, names, key);
        dict_set(run, entries, name, evaluate(run, names, key->next));
    }
    return value_dict(entries);
}

/* The kinds that begin by evaluating their left operand. */
static value evaluate_operator(runtime *run, scope *names, const node *at) {
    value left = evaluate(run, names, at->left), right;
    switch (at->kind) {
    case NODE_ATTRIBUTE:
        return operator_attribute(run, left, at->constant);
    case NODE_SLICE:
        right = evaluate_list(run, names, at->list, VALUE_TUPLE);
        return operator_slice(run, left, right.items[0], right.items[1], right.items[2]);
    case NODE_NOT:
        return value_boolean(!value_truth(left));
    case NODE_SIGN:
        value_need_real(run, left);
        return operator_apply(run, OPERATOR_MULTIPLY, left, at->constant);
    case NODE_AND:
    case NODE_OR:
        return value_truth(left) == (at->kind == NODE_OR) ? left : evaluate(run, names, at->right);
    case NODE_COMPARE:
        for (const node *link = at->list; link; link = link->next, left = right) {
            right = evaluate(run, names, link->right);
            if (!operator_apply(run, link->operation, left, right).integer)
                return value_boolean(false);
        }
        return value_boolean(true);
    default:
        right = evaluate(run, names, at->right);
        run->line = at->line;
        return at->kind == NODE_ITEM ? operator_item(run, left, right)
                                     : operator_apply(run, at->operation, left, right);
    }
}

static value evaluate_compound(runtime *run, scope *names, const node *at) {
    switch (at->kind) {
    case NODE_LIST:
    case NODE_TUPLE:
        return evaluate_list(run, names, at->list,
                             at->kind == NODE_LIST ? VALUE_LIST : VALUE_TUPLE);
    case NODE_DICT:
        return evaluate_dict(run, names, at->list);
    case NODE_CALL:
    case NODE_FILTER:
    case NODE_TEST:
        return evaluate_call(run, names, at);
    case NODE_CONDITIONAL:
        return evaluate(run, names,
                        value_truth(evaluate(run, names, at->condition)) ? at->left : at->right);
    case NODE_CAPTURE:
        return *run->captured;
    case NODE_LAMBDA:
        return (value){.kind = VALUE_MACRO, .macro = at, .scope = scope_keep(names)};
    default:
        return evaluate_operator(run, names, at);
    }
}

static value evaluate(runtime *run, scope *names, const node *expression) {
    run->line = expression->line;
    runtime_enter(run);
    value result = expression->kind == NODE_CONSTANT ? expression->constant
                   : expression->kind == NODE_NAME   ? look_up(run, names, expression->name)
                                                     : evaluate_compound(run, names, expression);
    runtime_leave(run);
    return result;
}

/* ---- Statements ------------------------------------------------------------------------------ */

static flow execute_with(runtime *run, scope *outer, const node *statement, value *output) {
    scope *names = scope_open(run, outer);
    for (const node *assignment = statement->list; assignment; assignment = assignment->next)
        assign(run, names, assignment->left, evaluate(run, outer, assignment->right));
    flow result = execute(run, names, statement->body, output);
    scope_close(run, names);
    return result;
}

/* An output or an assignment. A `break` or `continue` in its block abandons it. */
static flow execute_value(runtime *run, scope *names, const node *statement, value *output) {
    value captured = text_of("");
    flow result =
        statement->body ? execute_scoped(run, names, statement->body, &captured) : FLOW_NEXT;
    if (result != FLOW_NEXT)
        return result;
    run->captured = &captured;
    value content = evaluate(run, names, statement->right);
    run->captured = NULL;
    if (statement->kind == NODE_SET)
        assign(run, names, statement->left, content);
    else
        text_add(run, output, print_string(run, content));
    return FLOW_NEXT;
}

static flow execute_one(runtime *run, scope *names, const node *statement, value *output) {
    switch (statement->kind) {
    case NODE_OUTPUT:
    case NODE_SET:
        return execute_value(run, names, statement, output);
    case NODE_IF:
        for (const node *branch = statement->list; branch; branch = branch->next)
            if (!branch->condition || value_truth(evaluate(run, names, branch->condition)))
                return execute(run, names, branch->body, output);
        return FLOW_NEXT;
    case NODE_FOR:
        return run_loop(run, names, statement, evaluate(run, names, statement->right), 0, output);
    case NODE_WITH:
        return execute_with(run, names, statement, output);
    default:
        return statement->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

static flow execute(runtime *run, scope *names, const node *body, value *output) {
    flow result = FLOW_NEXT;
    runtime_enter(run);
    for (; body && result == FLOW_NEXT; body = body->next)
        result = execute_one(run, names, body, output);
    runtime_leave(run);
    return result;
}

value template_execute(runtime *run, const node *body) {
    value output = text_of("");
    execute(run, NULL, body, &output);
    return output;
}
