/* Parsing expressions, with Jinja's precedence. */
#include "template/parser.h"

/* From the loosest binding to the tightest. */
typedef enum precedence {
    LEVEL_OR,
    LEVEL_AND,
    LEVEL_COMPARE,
    LEVEL_SUM,
    LEVEL_JOIN,
    LEVEL_PRODUCT,
    LEVEL_POWER,
    LEVEL_UNARY,
} precedence;

static const struct infix {
    const char *spelling;
    precedence level;
    operator_kind operation;
} infixes[] = {
    {"or", LEVEL_OR},
    {"and", LEVEL_AND},
    {"==", LEVEL_COMPARE, OPERATOR_EQUAL},
    {"!=", LEVEL_COMPARE, OPERATOR_NOT_EQUAL},
    {"<", LEVEL_COMPARE, OPERATOR_LESS},
    {"<=", LEVEL_COMPARE, OPERATOR_LESS_EQUAL},
    {">", LEVEL_COMPARE, OPERATOR_GREATER},
    {">=", LEVEL_COMPARE, OPERATOR_GREATER_EQUAL},
    {"in", LEVEL_COMPARE, OPERATOR_IN},
    {"not", LEVEL_COMPARE, OPERATOR_NOT_IN},
    {"+", LEVEL_SUM, OPERATOR_ADD},
    {"-", LEVEL_SUM, OPERATOR_SUBTRACT},
    {"~", LEVEL_JOIN, OPERATOR_JOIN},
    {"*", LEVEL_PRODUCT, OPERATOR_MULTIPLY},
    {"/", LEVEL_PRODUCT, OPERATOR_DIVIDE},
    {"//", LEVEL_PRODUCT, OPERATOR_FLOOR_DIVIDE},
    {"%", LEVEL_PRODUCT, OPERATOR_MODULO},
    {"**", LEVEL_POWER, OPERATOR_POWER},
};

/* ---- Lexemes and nodes ----------------------------------------------------------------------- */

void parser_append(node_list *list, node *item) {
    *(list->last ? &list->last->next : &list->first) = item;
    list->last = item;
}

node *parser_node(parser *in, node_kind kind, node *left) {
    node *made = runtime_allocate(in->run, 1, sizeof *made);
    *made = (node){.kind = kind, .line = in->run->line, .left = left};
    return made;
}

void parser_advance(parser *in) {
    in->ahead = in->ahead->next;
    in->run->line = in->ahead->line;
}

static bool is_spelt(const lexeme *item, const char *spelling) {
    return (item->kind == LEXEME_NAME || item->kind == LEXEME_SYMBOL) &&
           text_is(item->content, spelling);
}

bool parser_sees(const parser *in, const char *spelling) {
    return is_spelt(in->ahead, spelling);
}

bool parser_takes(parser *in, const char *spelling) {
    bool found = parser_sees(in, spelling);
    if (found)
        parser_advance(in);
    return found;
}

static _Noreturn void unexpected(parser *in, const char *wanted, const char *quote) {
    value found = print_string(in->run, in->ahead->content);
    runtime_fail(in->run, "expected %s%s%s but found '%.*s'", quote, wanted, quote,
                 TEXT_QUOTE(found));
}

void parser_expect(parser *in, const char *spelling) {
    if (!parser_takes(in, spelling))
        unexpected(in, spelling, "'");
}

bool parser_continues(parser *in, const node_list *list, const char *close) {
    if (list->first && !parser_takes(in, ",")) {
        parser_expect(in, close);
        return false;
    }
    return !parser_takes(in, close);
}

void parser_nest(parser *in) {
    if (++in->nesting > TEMPLATE_MAX_NESTING)
        runtime_exceed(in->run, TEMPLATE_MAX_NESTING, "levels of nesting");
}

value parser_word(parser *in) {
    value word = in->ahead->content;
    if (in->ahead->kind != LEXEME_NAME)
        unexpected(in, "a name", "");
    parser_advance(in);
    return word;
}

node *parser_variable(parser *in) {
    node *variable = parser_node(in, NODE_NAME, NULL);
    variable->constant = parser_word(in);
    const value *known = dict_find(in->run, in->names, variable->constant);
    variable->name = (int)(known ? known->integer : in->names->count);
    dict_set(in->run, in->names, variable->constant, value_integer(variable->name));
    if (variable->name < NAME_RESERVED)
        in->mentions |= 1u << variable->name;
    return variable;
}

static node *constant(parser *in, value content) {
    node *made = parser_node(in, NODE_CONSTANT, NULL);
    made->constant = content;
    return made;
}

/* ---- Operands -------------------------------------------------------------------------------- */

static node *parse_collection(parser *in, node_kind kind, const char *close) {
    node *collection = parser_node(in, kind, NULL);
    node_list items = {0};
    while (parser_continues(in, &items, close)) {
        parser_append(&items, parser_expression(in));
        if (kind == NODE_DICT) {
            parser_expect(in, ":");
            parser_append(&items, parser_expression(in));
        }
    }
    collection->list = items.first;
    return collection;
}

static node *parse_primary(parser *in) {
    if (parser_takes(in, "true") || parser_takes(in, "True"))
        return constant(in, value_boolean(true));
    if (parser_takes(in, "false") || parser_takes(in, "False"))
        return constant(in, value_boolean(false));
    if (parser_takes(in, "none") || parser_takes(in, "None"))
        return constant(in, value_of(VALUE_NONE));
    if (in->ahead->kind == LEXEME_NAME)
        return parser_variable(in);
    if (parser_takes(in, "["))
        return parse_collection(in, NODE_LIST, "]");
    if (parser_takes(in, "{"))
        return parse_collection(in, NODE_DICT, "}");
    if (parser_takes(in, "(")) {
        node *inner =
            parser_sees(in, ")") ? parser_node(in, NODE_TUPLE, NULL) : parser_tuple(in, true);
        parser_expect(in, ")");
        return inner;
    }
    if (in->ahead->kind != LEXEME_CONSTANT)
        unexpected(in, "an expression", "");
    node *literal = constant(in, in->ahead->content);
    parser_advance(in);
    return literal;
}

/* After the opening parenthesis. */
static node *parse_arguments(parser *in) {
    node_list arguments = {0};
    while (parser_continues(in, &arguments, ")")) {
        node *wrapper = NULL;
        if (parser_sees(in, "*") || parser_sees(in, "**")) {
            wrapper = parser_node(in, NODE_SPREAD, NULL);
            wrapper->operation = parser_sees(in, "*") ? OPERATOR_MULTIPLY : OPERATOR_POWER;
            parser_advance(in);
        } else if (is_spelt(in->ahead->next, "=")) {
            wrapper = parser_node(in, NODE_KEYWORD, NULL);
            wrapper->constant = parser_word(in);
            parser_advance(in);
        }
        node *argument = parser_expression(in);
        if (wrapper)
            wrapper->left = argument;
        parser_append(&arguments, wrapper ? wrapper : argument);
    }
    return arguments.first;
}

static node *parse_call(parser *in, node *callee) {
    node *made = parser_node(in, NODE_CALL, callee);
    made->list = parse_arguments(in);
    return made;
}

static node *parse_bound(parser *in) {
    bool omitted = parser_sees(in, ":") || parser_sees(in, "]");
    return omitted ? constant(in, value_of(VALUE_NONE)) : parser_expression(in);
}

/* After the opening bracket. */
static node *parse_subscript(parser *in, node *object) {
    node *made = parser_node(in, NODE_ITEM, object);
    node *first = parse_bound(in);
    if (parser_takes(in, ":")) {
        made->kind = NODE_SLICE;
        made->list = first;
        first->next = parse_bound(in);
        first->next->next =
            parser_takes(in, ":") ? parse_bound(in) : constant(in, value_of(VALUE_NONE));
    } else if (parser_takes(in, ",")) {
        made->right = parse_collection(in, NODE_TUPLE, "]");
        first->next = made->right->list;
        made->right->list = first;
        return made;
    } else {
        made->right = first;
    }
    parser_expect(in, "]");
    return made;
}

static node *parse_postfix(parser *in, node *operand) {
    for (;;) {
        if (parser_takes(in, "(")) {
            operand = parse_call(in, operand);
        } else if (parser_takes(in, "[")) {
            operand = parse_subscript(in, operand);
        } else if (!parser_takes(in, ".")) {
            return operand;
        } else if (in->ahead->content.kind == VALUE_INTEGER) {
            operand = parser_node(in, NODE_ITEM, operand);
            operand->right = parse_primary(in);
        } else {
            operand = parser_node(in, NODE_ATTRIBUTE, operand);
            operand->constant = parser_word(in);
        }
    }
}

node *parser_filter(parser *in, node *operand) {
    node *filter = parser_node(in, NODE_FILTER, operand);
    filter->constant = parser_word(in);
    filter->builtin = builtin_filter(filter->constant);
    if (parser_takes(in, "("))
        filter->list = parse_arguments(in);
    return filter;
}

/* Whether a test is followed by one argument with no parentheses, as in `is divisibleby 3`. */
static bool sees_bare_argument(const parser *in) {
    static const char *const keywords[] = {"and", "or", "if", "else", "is", "in", "not"};
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        if (parser_sees(in, keywords[i]))
            return false;
    return in->ahead->kind == LEXEME_NAME || in->ahead->kind == LEXEME_CONSTANT ||
           parser_sees(in, "[") || parser_sees(in, "{");
}

static node *parse_test(parser *in, node *operand) {
    bool negated = parser_takes(in, "not");
    node *test = parser_node(in, NODE_TEST, operand);
    test->constant = parser_word(in);
    test->builtin = builtin_find(builtin_tests, test->constant);
    if (parser_takes(in, "("))
        test->list = parse_arguments(in);
    else if (sees_bare_argument(in))
        test->list = parse_postfix(in, parse_primary(in));
    return negated ? parser_node(in, NODE_NOT, test) : test;
}

/* ---- Operators ------------------------------------------------------------------------------- */

static node *parse_signed(parser *in) {
    int sign = 0;
    while (parser_sees(in, "-") || parser_sees(in, "+")) {
        sign = (sign < 0) == parser_sees(in, "-") ? 1 : -1;
        parser_advance(in);
    }
    node *operand = parse_postfix(in, parse_primary(in));
    if (!sign)
        return operand;
    operand = parser_node(in, NODE_SIGN, operand);
    operand->constant = value_integer(sign);
    return operand;
}

static node *parse_filtered(parser *in) {
    node *operand = parse_signed(in);
    for (;;) {
        if (parser_takes(in, "|"))
            operand = parser_filter(in, operand);
        else if (parser_takes(in, "is"))
            operand = parse_test(in, operand);
        else if (parser_takes(in, "("))
            operand = parse_call(in, operand);
        else
            return operand;
    }
}

static const struct infix *take_infix(parser *in, precedence loosest) {
    for (size_t i = 0; i < COUNT_OF(infixes); i++)
        if (infixes[i].level >= loosest && parser_takes(in, infixes[i].spelling)) {
            if (infixes[i].operation == OPERATOR_NOT_IN)
                parser_expect(in, "in");
            return &infixes[i];
        }
    return NULL;
}

/* An expression whose operators bind at least as tightly as `loosest`. */
static node *parse_binary(parser *in, precedence loosest) {
    parser_nest(in);
    node *left = loosest <= LEVEL_COMPARE && parser_takes(in, "not")
                     ? parser_node(in, NODE_NOT, parse_binary(in, LEVEL_COMPARE))
                     : parse_filtered(in);
    node *link = NULL; /* the last comparison of a chain such as `a < b < c` */
    for (const struct infix *infix; (infix = take_infix(in, loosest));) {
        node_kind kind = infix->level == LEVEL_OR    ? NODE_OR
                         : infix->level == LEVEL_AND ? NODE_AND
                                                     : NODE_BINARY;
        node *joined = parser_node(in, kind, left);
        joined->operation = infix->operation;
        joined->right = parse_binary(in, infix->level + 1);
        if (infix->level != LEVEL_COMPARE) {
            left = joined;
        } else if (link) {
            link->next = joined;
        } else {
            left = parser_node(in, NODE_COMPARE, left);
            left->list = joined;
        }
        link = infix->level == LEVEL_COMPARE ? joined : NULL;
    }
    in->nesting--;
    return left;
}

node *parser_expression(parser *in) {
    node *result = parse_binary(in, LEVEL_OR);
    while (parser_takes(in, "if")) {
        parser_nest(in);
        result = parser_node(in, NODE_CONDITIONAL, result);
        result->condition = parse_binary(in, LEVEL_OR);
        result->right =
            parser_takes(in, "else")
                ? parser_expression(in)
                : constant(in, value_undefined(text_of("if"), "was false and has no 'else'"));
        in->nesting--;
    }
    return result;
}

node *parser_tuple(parser *in, bool takes_if) {
    node_list items = {0};
    do {
        if (items.first && (parser_sees(in, ")") || parser_sees(in, "}}") || parser_sees(in, "%}")))
            break;
        node *item = takes_if ? parser_expression(in) : parse_binary(in, LEVEL_OR);
        if (!items.first && !parser_sees(in, ","))
            return item;
        parser_append(&items, item);
    } while (parser_takes(in, ","));
    node *tuple = parser_node(in, NODE_TUPLE, NULL);
    tuple->list = items.first;
    return tuple;
}
