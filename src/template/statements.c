/* Parsing text, output and block tags. Each tag's function starts after the tag's name and stops
 * before its last "%}". */
#include "template/parser.h"

static node *parse_body(parser *in);

/* The rest of an opening tag, and what follows it up to the name of a tag that is not a
 * statement's own. */
static node *parse_branch(parser *in) {
    parser_takes(in, ":");
    parser_expect(in, "%}");
    return parse_body(in);
}

static void expect_end(parser *in, const char *end, const node *opening) {
    if (in->ahead->kind == LEXEME_END) {
        in->run->line = opening->line;
        runtime_fail(in->run, "'%s' lacks its '%s'", end + strlen("end"), end);
    }
    parser_expect(in, end);
}

/* A body from which `break` and `continue` cannot reach an enclosing loop. */
static void parse_sealed_body(parser *in, node *owner, const char *end) {
    bool in_loop = in->in_loop;
    in->in_loop = false;
    owner->body = parse_branch(in);
    in->in_loop = in_loop;
    expect_end(in, end, owner);
}

static node *parse_target(parser *in) {
    node_list targets = {0};
    bool is_tuple = false;
    parser_nest(in);
    do {
        node *target;
        if (parser_takes(in, "(")) {
            target = parse_target(in);
            parser_expect(in, ")");
        } else {
            target = parser_variable(in);
            if (parser_takes(in, ".")) {
                target = parser_node(in, NODE_ATTRIBUTE, target);
                target->constant = parser_word(in);
            }
        }
        parser_append(&targets, target);
        is_tuple |= parser_sees(in, ",");
    } while (parser_takes(in, ",") && !parser_sees(in, ")"));
    in->nesting--;
    if (!is_tuple)
        return targets.first;
    node *tuple = parser_node(in, NODE_TUPLE, NULL);
    tuple->list = targets.first;
    return tuple;
}

static node *parse_if(parser *in) {
    node *statement = parser_node(in, NODE_IF, NULL);
    node_list branches = {0};
    for (bool is_else = false;;) {
        node *branch = parser_node(in, NODE_IF, NULL);
        branch->condition = is_else ? NULL : parser_tuple(in, false);
        branch->body = parse_branch(in);
        parser_append(&branches, branch);
        if (is_else)
            break;
        is_else = parser_takes(in, "else");
        if (!is_else && !parser_takes(in, "elif"))
            break;
    }
    statement->list = branches.first;
    expect_end(in, "endif", statement);
    return statement;
}

static node *parse_for(parser *in) {
    node *statement = parser_node(in, NODE_FOR, parse_target(in));
    parser_expect(in, "in");
    statement->right = parser_tuple(in, false);
    if (parser_takes(in, "if"))
        statement->condition = parser_expression(in);
    statement->recursive = parser_takes(in, "recursive");
    bool in_loop = in->in_loop;
    in->in_loop = true;
    statement->body = parse_branch(in);
    in->in_loop = in_loop;
    if (parser_takes(in, "else"))
        statement->list = parse_branch(in);
    expect_end(in, "endfor", statement);
    return statement;
}

static node *output_of(parser *in, node *expression) {
    node *statement = parser_node(in, NODE_OUTPUT, NULL);
    statement->right = expression;
    return statement;
}

/* Makes the statement's value the output of a block, through any further filters. */
static node *parse_capture(parser *in, node *statement, const char *end) {
    while (parser_takes(in, "|"))
        statement->right = parser_filter(in, statement->right);
    statement->body = parse_branch(in);
    expect_end(in, end, statement);
    return statement;
}

static node *parse_set(parser *in) {
    node *statement = parser_node(in, NODE_SET, parse_target(in));
    bool is_block = !parser_takes(in, "=");
    statement->right = is_block ? parser_node(in, NODE_CAPTURE, NULL) : parser_tuple(in, true);
    return is_block ? parse_capture(in, statement, "endset") : statement;
}

static node *parse_filter_block(parser *in) {
    node *filtered = parser_filter(in, parser_node(in, NODE_CAPTURE, NULL));
    return parse_capture(in, output_of(in, filtered), "endfilter");
}

/* After the opening parenthesis. */
static node *parse_parameters(parser *in) {
    node_list parameters = {0};
    while (parser_continues(in, &parameters, ")")) {
        node *parameter = parser_variable(in);
        if (parser_takes(in, "="))
            parameter->left = parser_expression(in);
        parser_append(&parameters, parameter);
    }
    return parameters.first;
}

static void parse_macro_body(parser *in, node *macro, const char *end) {
    unsigned outer = in->mentions;
    in->mentions = 0;
    parse_sealed_body(in, macro, end);
    macro->mentions = in->mentions;
    for (const node *parameter = macro->list; parameter; parameter = parameter->next)
        if (parameter->name < NAME_RESERVED)
            macro->mentions &= ~(1u << parameter->name);
    in->mentions |= outer;
}

static node *parse_macro(parser *in) {
    node *statement = parser_node(in, NODE_SET, parser_variable(in));
    node *macro = parser_node(in, NODE_LAMBDA, NULL);
    macro->constant = statement->left->constant;
    parser_expect(in, "(");
    macro->list = parse_parameters(in);
    parse_macro_body(in, macro, "endmacro");
    statement->right = macro;
    return statement;
}

static node *parse_call_block(parser *in) {
    node *caller = parser_node(in, NODE_LAMBDA, NULL);
    caller->constant = text_of("caller");
    if (parser_takes(in, "("))
        caller->list = parse_parameters(in);
    node *invocation = parser_expression(in);
    if (invocation->kind != NODE_CALL)
        runtime_fail(in->run, "'call' must be followed by a call");
    invocation->body = caller;
    parse_macro_body(in, caller, "endcall");
    return output_of(in, invocation);
}

static node *parse_with(parser *in) {
    node *statement = parser_node(in, NODE_WITH, NULL);
    node_list assignments = {0};
    while (assignments.first ? parser_takes(in, ",") : !parser_sees(in, "%}")) {
        node *assignment = parser_node(in, NODE_SET, parse_target(in));
        parser_expect(in, "=");
        assignment->right = parser_expression(in);
        parser_append(&assignments, assignment);
    }
    statement->list = assignments.first;
    statement->body = parse_branch(in);
    expect_end(in, "endwith", statement);
    return statement;
}

/* It marks the assistant's text for training, and changes no output. */
static node *parse_generation(parser *in) {
    node *statement = parser_node(in, NODE_WITH, NULL);
    parse_sealed_body(in, statement, "endgeneration");
    return statement;
}

static node *parse_loop_control(parser *in, node_kind kind) {
    if (!in->in_loop)
        runtime_fail(in->run, "'break' and 'continue' belong directly inside a loop");
    return parser_node(in, kind, NULL);
}

static node *parse_break(parser *in) {
    return parse_loop_control(in, NODE_BREAK);
}

static node *parse_continue(parser *in) {
    return parse_loop_control(in, NODE_CONTINUE);
}

/* NULL if the tag begins no statement. */
static node *parse_statement(parser *in) {
    static const struct {
        const char *name;
        node *(*parse)(parser *in);
    } tags[] = {
        {"if", parse_if},           {"for", parse_for},
        {"set", parse_set},         {"macro", parse_macro},
        {"call", parse_call_block}, {"filter", parse_filter_block},
        {"with", parse_with},       {"generation", parse_generation},
        {"break", parse_break},     {"continue", parse_continue},
    };
    for (size_t i = 0; i < COUNT_OF(tags); i++)
        if (parser_takes(in, tags[i].name)) {
            node *statement = tags[i].parse(in);
            parser_expect(in, "%}");
            return statement;
        }
    return NULL;
}

static node *parse_body(parser *in) {
    node_list body = {0};
    parser_nest(in);
    while (in->ahead->kind != LEXEME_END) {
        node *statement;
        if (in->ahead->kind == LEXEME_TEXT) {
            statement = output_of(in, parser_node(in, NODE_CONSTANT, NULL));
            statement->right->constant = in->ahead->content;
            parser_advance(in);
        } else if (parser_takes(in, "{{")) {
            statement = output_of(in, parser_tuple(in, true));
            parser_expect(in, "}}");
        } else {
            parser_expect(in, "{%");
            statement = parse_statement(in);
        }
        if (!statement)
            break;
        parser_append(&body, statement);
    }
    in->nesting--;
    return body.first;
}

void template_build(runtime *run, const lexeme *first, template_tree *tree) {
    static const char *const reserved[NAME_RESERVED] = {"loop", "caller", "varargs", "kwargs"};
    parser in = {.run = run, .ahead = first, .names = dict_new(run)};
    for (int i = 0; i < NAME_RESERVED; i++)
        dict_set(run, in.names, text_of(reserved[i]), value_integer(i));
    run->line = first->line;
    tree->names = in.names;
    tree->body = parse_body(&in);
    if (in.ahead->kind != LEXEME_END) {
        value tag = parser_word(&in);
        runtime_fail(run, "the tag '%.*s' is unknown or out of place", TEXT_QUOTE(tag));
    }
}
