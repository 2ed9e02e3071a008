"""Random Jinja: expressions that mostly have the types they need, statements, and whitespace.

A grammar maps each symbol to its forms, separated by "¦". In a form, a capital letter between
angle brackets stands for another symbol.
"""

import random
import re

VARIABLES = {
    "n": 3,
    "half": 0.5,
    "nothing": None,
    "word": "Grüße",
    "line": "  one two\tThree-four \n",
    "page": "a\n\n b\r\nc <&> 'q' \"🦩\"\n",
    "numbers": [3, -1, 2, 2, 10],
    "words": ["b", "A", "a", "", "é"],
    "entry": {"b": 1, "A": [True, None], "items": "x", "c": {"d": 2.5e-7}},
    "turns": [
        {"role": "user", "text": "Hi", "n": 2},
        {"role": "Assistant", "text": "", "n": 1, "calls": []},
        {"role": "user", "text": "Bye", "n": 1, "calls": [{"id": 7}]},
    ],
}

# Integers, floats, numbers, strings, booleans, lists, words, dicts, turns, anything.
LEAVES = {
    "I": "0¦1¦2¦3¦-1¦-2¦7¦12¦n¦true",
    "F": "0.0¦half¦1.5¦-2.25¦2.675¦1e3¦1.5e-7¦1234567.125¦1e16",
    "N": "<I>¦<F>",
    "S": r"""''¦' '¦'a'¦"b"¦'e'¦'\n'¦'12'¦' -1.5 '¦'ΟΔΟΣ ǆ'¦'a.b-c d'¦"it's"¦word¦line¦page""",
    "B": "true¦False",
    "L": "[]¦numbers¦[1, 2.5]¦[0, 1, 0]",
    "W": "[]¦words¦['x', 'Y', 'x']",
    "D": "{}¦entry¦turns[0]¦{'k': 1, 'j': 'v'}",
    "T": "turns¦turns[1:]¦turns[:0]",
    "A": "<I>¦<F>¦<S>¦<B>¦<L>¦<W>¦<D>¦<T>¦none¦nothing¦absent¦entry.absent¦(1, 'a')",
    "K": "0¦1¦2¦-1¦-3¦5¦9",  # small integers
    "C": "==¦!=¦<¦<=¦>¦>=",
    "R": "'role'¦'text'¦'n'",
}
EXPRESSIONS = {
    "I": """<I> + <I>¦<I> - <I>¦<I> * <I>¦<I> // <I>¦<I> % <I>¦(<K>) ** 2¦-<I>¦+(<I>)¦(<I>)
        ¦(<I>)|abs¦(<S>)|length¦(<L>)|count¦(<D>)|length¦(<A>)|int¦(<S>)|int(<K>)¦(<S>).find(<S>)
        ¦(<S>).rfind(<S>, <K>)¦(<S>).find(<S>, <K>, <K>)¦(<S>).count(<S>)¦(<S>).count(<S>, <K>)
        ¦(<S>).index(<S>)¦(<L>).count(<I>)¦(<L>).index(<I>)¦(<S>)|wordcount¦(<T>)|sum('n')""",
    "F": """<N> / <N>¦<F> + <N>¦<N> - <F>¦<F> * <N>¦<F> // <N>¦<N> % <F>¦-<F>¦(<F>)¦(<A>)|float
        ¦(<N>)|round¦(<N>)|round(<K>)¦(<N>)|round(1, 'floor')¦(<N>)|round(0, 'ceil')¦2 ** <K>""",
    "N": "<I>¦<F>¦(<L>)|sum¦(<L>)|max¦(<L>)|min¦(<L>)[<K>]¦(<L>)|first¦(<L>)|last",
    "S": """<S> + <S>¦<A> ~ <A>¦(<S>) * <K>¦(<S>)[<K>]¦(<S>)[<K>:]¦(<S>)[:<K>]¦(<S>)[<K>:<K>:<K>]
        ¦(<S>)[::-1]¦(<A>)|string¦(<A>)|trim¦(<S>)|trim(<S>)¦(<A>)|upper¦(<S>)|lower¦(<S>)|title
        ¦(<S>)|capitalize¦(<S>)|center(<K>)¦(<S>)|replace(<S>, <S>)¦(<S>)|replace(<S>, <A>, <K>)
        ¦(<S>)|indent¦(<S>)|indent(<K>, <B>, <B>)¦(<S>)|truncate(9, <B>, leeway=0)
        ¦(<S> ~ '')|reverse
        ¦(<A>)|tojson¦(<A>)|tojson(indent=<K>)¦(<A>)|tojson(ensure_ascii=true, sort_keys=true)
        ¦(<D>)|tojson(separators=(',', ':'))¦(<A>)|join(<S>)¦(<T>)|join(', ', attribute=<R>)
        ¦(<S>).join(<W>)¦(<S>).strip()¦(<S>).lstrip(<S>)¦(<S>).rstrip(<S>)¦(<S>).upper()
        ¦(<S>).title()¦(<S>).swapcase()¦(<S>).capitalize()¦(<S>).casefold()¦(<S>).zfill(<K>)
        ¦(<S>).replace(<S>, <S>)¦(<S>).removeprefix(<S>)¦(<S>).removesuffix(<S>)¦(<S>).ljust(<K>)
        ¦(<S>).rjust(9, '.')¦(<S>).center(<K>, '*')¦(<W>)|first¦(<W>)|max¦(<S>)|default(<S>, <B>)
        ¦'%s and %r' % (<A>, <A>)¦'%5d|%-4s|%+.2f' % (<N>, <S>, <N>)¦'%s'|format(<A>)
        ¦'%05x %e %g' % (<I>, <N>, <N>)¦'{} {!r}'.format(<A>, <A>)¦'{:,} {:08.3f}'.format(<N>, <N>)
        ¦'{1:>7}{0:^6}{x:+}'.format(<I>, <S>, x=<N>)¦'{:.3} {:.1%}'.format(<F>, <N>)
        ¦(<A>)|e¦(<S>)|safe¦(<S>)|forceescape""",
    "B": """<N> <C> <N>¦<S> <C> <S>¦<L> <C> <L>¦<I> <C> <I> <C> <I>¦<A> == <A>¦<A> != <A>¦not <A>
        ¦<B> and <B>¦<B> or <B>¦(<B>)¦<S> in <S>¦<A> in <L>¦<S> not in <W>¦<A> in <D>¦<A> in <A>
        ¦<A> is defined¦<A> is not none¦(<A>) is string¦(<A>) is number¦(<A>) is integer
        ¦(<A>) is float¦(<A>) is boolean¦(<A>) is mapping¦(<A>) is iterable¦(<A>) is sequence
        ¦(<A>) is true¦(<A>) is false¦(<A>) is callable¦(<I>) is odd¦(<I>) is divisibleby 3
        ¦(<A>) is eq(<A>)¦(<S>) is in(<W>)¦(<S>) is lower¦(<S>) is upper¦((<S>) is escaped)
        ¦(<S>).startswith(<S>)¦(<S>).endswith((<S>, <S>))¦(<S>).startswith(<S>, <K>)
        ¦(<S>).isdigit()¦(<S>).isalpha()¦(<S>).isalnum()¦(<S>).isspace()¦(<S>).istitle()""",
    "L": """[<N>, <N>]¦<L> + <L>¦(<L>) * <K>¦(<L>)[<K>:<K>]¦(<L>)[::<K>]¦range(<K>)|list
        ¦range(<K>, <K>, <K>)|list¦(<L>)|sort¦(<L>)|sort(reverse=<B>)¦(<L>)|reverse|list
        ¦(<L>)|unique|list¦(<L>)|select|list¦(<L>)|reject('odd')|list¦(<L>)|select('gt', <N>)|list
        ¦(<W>)|map('length')|list¦(<T>)|map(attribute='n')|list""",
    "W": """[<S>, <S>]¦(<S>).split()¦(<S>).split(<S>)¦(<S>).split(<S>, <K>)¦(<S>).rsplit(none, <K>)
        ¦(<S>).rsplit(<S>, 1)¦(<S>).splitlines(<B>)¦(<S>).partition(<S>)|list¦(<S>)|list
        ¦(<S>).rpartition(<S>)|list¦(<D>)|list¦(<D>).keys()|list¦(<W>)|sort(case_sensitive=<B>)
        ¦(<W>)|unique|list¦(<W>)|map('upper')|list¦(<W>)|map('replace', <S>, <S>)|list
        ¦(<T>)|map(attribute='text')|list¦(<W>)|reject('equalto', <S>)|list""",
    "D": "{<S>: <A>, <S>: <A>}¦dict(<D>, z=<A>)¦dict((<D>).items())¦(<D>).copy()¦(<T>)|last",
    "T": """(<T>)|selectattr(<R>)|list¦(<T>)|rejectattr('calls', 'defined')|list¦(<T>)[::-1]
        ¦(<T>)|selectattr('role', 'in', ['user', <S>])|list¦(<T>)|sort(attribute='n,role')
        ¦(<T>)|unique(attribute=<R>)|list¦(<T>)|sort(true, attribute=<R>)""",
    "A": """<I>¦<F>¦<S>¦<S>¦<B>¦<L>¦<W>¦<D>¦<T>¦((<A>) if <A> else <A>)¦((<A>) if <B>)¦(<A> or <A>)
        ¦(<A> and <A>)¦[<A>, <A>]¦(<A>,)¦(<D>).get(<S>)¦(<D>).get('b', <A>)¦(<A>).b¦(<A>)[<K>]
        ¦(<A>)['role']¦(<D>)|dictsort¦(<D>)|items|list¦(<D>).items()¦(<D>).values()¦(<A>)|list
        ¦(<A>)|default(<A>)¦(<A>)|length¦(<A>)|first¦(<A>) + (<A>)¦(<L>)|batch(2, <A>)|list
        ¦(<W>)|slice(3)|list¦(<T>)|groupby(<R>)¦(<T>)|map(attribute='calls.0.id', default=0)|list
        ¦(<T>)|max(attribute=<R>)¦range(<K>, <K>)|list¦(<D>)|attr('b')""",
}

# Programs, statements, those that belong in a loop, names, expressions.
STATEMENT_LEAVES = {
    "P": "<S>",
    "S": "{{ <E> }};¦{% set <V> = <E> %}¦{% set ns.v = <E> %}¦-",
    "L": "<S>¦{{ loop.index }}¦{{ loop.last }}¦{{ loop.revindex0 }}",
    "V": "a¦b¦c",
    "E": "<V>¦<V>¦ns.v¦1¦'s'¦0¦n¦<V> is defined¦<V> ~ 'x'¦<V> == 2¦not <V>",
    "I": "[]¦[1, 2, 3]¦numbers¦'xy'¦entry¦absent",
}
STATEMENTS = {
    "P": "<S>¦<S><S>¦<S><S><S>",
    "S": """{{ <E> }};¦{% set <V> = <E> %}¦{% set a, b = <E>, <E> %}¦{% if <E> %}<P>{% endif %}
        ¦{% if <E> %}<P>{% elif <E> %}<P>{% else %}<P>{% endif %}
        ¦{% for <V> in <I> %}<L><L>{% endfor %}
        ¦{% for <V> in <I> if <E> %}<L><L>{% else %}<P>{% endfor %}
        ¦{% set <V> %}<P>{% endset %}¦{% filter upper %}<P>{% endfilter %}
        ¦{% with <V> = <E> %}<P>{% endwith %}¦{% generation %}<P>{% endgeneration %}
        ¦{% macro m(a, b=<E>) %}<S>{% endmacro %}<S>{{ m(<E>) }}
        ¦{% macro w() %}({{ caller(<E>) }}){% endmacro %}{% call(<V>) w() %}<P>{% endcall %}""",
    "L": """<P>¦<L><L>¦{% if <E> %}{% break %}{% endif %}¦{% if <E> %}{% continue %}{% endif %}
        ¦{{ loop.previtem }}{{ loop.nextitem }}¦{{ loop.length }}¦{{ loop.cycle('p', 'q') }}
        ¦{{ loop.changed(<E>) }}¦{% with %}<L>{% endwith %}¦{% set <V> %}<L>{% endset %}""",
}

# Programs, statements, text, the signs that open a tag, and those that close a block or an output.
SPACING_LEAVES = {
    "P": "<T>",
    "S": "<T>",
    "T": "<W>¦<W><W>¦<W>x<W>¦<W><W><W>¦<W>{<W>}<W>",
    "W": "¦ ¦  ¦\t¦\n¦\n¦\r\n¦\r¦\xa0¦\f¦\u2028",
    "O": "¦¦-¦+",
    "C": "¦¦-¦+",
    "E": "¦-",
}
SPACING = {
    "P": "<T><S><T>¦<T><S><T><S><T>¦<S><S>",
    "S": """{{<O> n <E>}}¦{#<O> note<W><C>#}¦{%<O><W>set a = 1<W><C>%}
        ¦{%<O> if n <C>%}<P>{%<O> else <C>%}<P>{%<O> endif <C>%}
        ¦{%<O> for a in 'xy' <C>%}<P>{%<O> endfor <C>%}¦{{<O> '<T>' <E>}}
        ¦{%<O> raw <E>%}<T>{{ n }}<T>{%<O> endraw <C>%}""",
}


def programs(start, branches, leaves, count, depth):
    generator = random.Random(start)
    forms = {symbol: re.split(r"(?:\n +)?¦", text) for symbol, text in branches.items()}
    ends = {symbol: text.split("¦") for symbol, text in leaves.items()}

    def expand(text, left):
        def choose(match):
            goes_on = left > 0 and match[1] in forms and generator.random() < 0.8
            return expand(generator.choice((forms if goes_on else ends)[match[1]]), left - 1)

        return re.sub("<([A-Z])>", choose, text)

    return [expand(start, generator.randint(1, depth)) for _ in range(count)]


def expressions(count):
    return programs("{{ <A> }}|{{ <S> }}", EXPRESSIONS, LEAVES, count, depth=4)


def statements(count):
    start = "{% set ns = namespace(v=0) %}<P><P>{{ a }}{{ b }}{{ ns.v }}"
    return programs(start, STATEMENTS, STATEMENT_LEAVES, count, depth=6)


def spacings(count):
    return programs("<P>", SPACING, SPACING_LEAVES, count, depth=5)
