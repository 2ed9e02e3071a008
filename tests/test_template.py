"""The template language against Jinja2, as transformers sets it up."""

# In the tables, a case is one line.
# ruff: noqa: E501

import re
import unicodedata

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

import jinja_programs
from jinja_programs import VARIABLES
from support import converse

# Jinja2 compiles to Python, which warns of such things as `1[0]`.
pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")


def render(*sources, variables=VARIABLES):
    requests = [{"source": source, "variables": variables} for source in sources]
    return converse("template_driver", requests)


def jinja(source, variables=VARIABLES):
    """The output, or None for any failure."""
    try:
        return _compile_jinja_template(source).render(**variables)
    except Exception:
        return None


def check(sources, variables=VARIABLES):
    """Both give the same text, or both fail. Returns how many gave text."""
    wanted = [jinja(source, variables) for source in sources]
    replies = render(*sources, variables=variables)
    wrong = [
        f"{source!r}\n    gave {reply.get('text', reply)!r}\n    not  {text!r}"
        for source, reply, text in zip(sources, replies, wanted, strict=True)
        if reply.get("text") != text
    ]
    assert not wrong, f"{len(wrong)} differ:\n" + "\n".join(sorted(wrong, key=len)[:40])
    return len(wanted) - wanted.count(None)


def lines(text):
    return [line.strip() for line in text.strip().split("\n")]


EXPRESSIONS = r"""
    1_000 + 0x1F + 0o17 + 0b11, 0XfF, 0B1, 0O7, 1_0.5e-1_0, 1E3, 00, 1.e
    'a' "b" 'c', '\x41\u00e9\U0001F9A9\101\0\q\'\"\\\a\b\f\v', '}}', '%}'
    1e15, 1e16, 0.0001, 0.00001, 1 / 3, 1e22, 5e-324, 1.7976931348623157e308, -0.0, 0.1 + 0.2
    9223372036854775807, -9223372036854775807 - 1, 2 ** 62, 2 ** -1, 2 ** 3 ** 2, -2 ** 2
    -7 // 2, -7 % 2, 7 // -2, 7 % -2, -7.5 // 2, 7.5 % -2, 0.0 // -1, true + true, +true, --true
    1 + 2 ~ '' == '3' if false else 1 ~ 2 * 3, not 1 == 2, not not 0, -numbers[0]|abs, 1 < 2 < 2
    'a' if false else 'b' if false else 'c', 'a' if false if true, 1 if 0 or 2 and 3
    [1, 2,], {'a': 1,}, (1,), (), {1: 'a', 1.0: 'b', true: 'c', none: 1, (1, 2): 3}, {'a': {'b': 1}}
    {(1, 2): 3}[1, 2], numbers.0, [[1, 2]].0.1, numbers[:], numbers[::], numbers[none:2], numbers[1.0]
    entry['items'], entry.items()|list, entry['get']('b'), entry.c.d, entry.pop, numbers.append
    entry.keys() == entry.keys(), 'b' in entry.keys(), entry.keys()|length, entry.values()[0]
    absent, [absent], absent|length, absent|list, absent|string, absent == absent, 1 in absent
    absent|default('d'), none|default('d'), ''|d('d', true), absent|items|list, absent|join
    none|select|list, none|map('upper')|list, nothing|selectattr('a')|list, none.a, none[0]
    numbers|select('odd') is iterable, not []|select, numbers|select('>', 99)|first is undefined
    range(5)[1:3]|list, range(3), range(3) == range(3), range(9)[-1], 2 in range(3)
    dict(a=1), dict([('a', 1)], b=2), dict(**entry), dict.fromkeys('aba'), dict.fromkeys([1], 0)
    namespace(a=1), namespace({'a': 1}, self=2).self, namespace().a, range(*[1, 3])|list
    '0x1f'|int(base=16), '1_0'|int, '1__0'|int, '_1'|int, '1e3'|int, '1e'|int(7), 'nan'|int
    '11'|int(base=2), '0b11'|int(base=2), '0b11'|int(base=0), '010'|int(base=0), '+ 1'|int, '0x1'|int
    'inf'|float, '-Infinity'|float, 'nan'|float, '0x1p3'|float, '.5'|float, '1.'|float, []|float(1)
    0.5|round, 1.5|round, 2.675|round(2), 25|round(-1), 35|round(-1), 1e300|round(2), -0.2|round
    ['inf'|float, 'nan'|float]|tojson, {1: 2, none: 3, 1.5: 4, false: 5}|tojson, (1, 2)|tojson
    '\0\x1f\x7f\x80\u2028🦩"\\/'|tojson, '\x7f🦩é'|tojson(true), entry|tojson(indent='\t')
    [[], {}, [[]]]|tojson(indent=0), entry|tojson(indent=1, separators=[';', '='], sort_keys=1)
    ['\0\x7f\x80\xa0\xad é\u200b\U000e0001\U0010ffff', "'", '"', '\'"', '\\\n\t\r']
    '%(a)s %(b)05.1f %%' % {'a': 1, 'b': 2}, '%*d|%.2s|%c%c|%#x|%o|% d' % (4, 1, 'abc', 65, 'b', 255, 8, 1)
    '%s' % numbers, '%s' % entry, '%s' % none, '%.3d' % 5, '%i' % -1.5, '%(a)s'|format(a=1)
    '{0[0]} {e.b} {e[c][d]} {{}} {0!s:.4}'.format(numbers, e=entry), '{b}'.format_map(entry)
    '{:{}{}}|{:#b}|{:_}|{:=+6}|{:🦩<3}|{:X}|{:e}|{:c}'.format(1, '<', 3, 5, 10 ** 7, 4, 'a', 255, 1, 97)
    'a\vb\x1cc\x85d\u2028e\r\nf\r'.splitlines(), ' a\x1fb\xa0c '.split(), 'a,b'.split(sep=',', maxsplit=0)
    "they're o'neil-x (y)"|title, "they're".title(), 'ß ŉ İ ǅ ﬁ'|upper, 'İ ΑΣ Σ ΑΣ.'|lower, 'ǆ'|capitalize
    '<' + '<'|safe, '<'|safe + '<', '<'|safe ~ '<', '<'|e|e, ('<'|safe)|trim + '<', ['<'|safe]
    ('%s'|safe) % '<', ('{}'|safe).format('<'), (','|safe).join(['<', '>']), entry|tojson|safe + '<'
    n is sameas n, none is sameas none, 1 is sameas true, entry is sameas entry, 'e' is filter, 'x' is test
    n is divisibleby 3 and n is in [3], n is not ge 4, n is odd or 0, 1 if n is odd else 2
    turns|groupby('n')|map(attribute='grouper')|list, (turns|groupby('role'))[0].list|length
    entry|dictsort(true), {'a': 2, 'b': 1}|dictsort(by='value', reverse=true), [[1], [2]]|sum(start=[])
    strftime_now('%Y %% %B') == strftime_now('%Y') ~ ' % ' ~ strftime_now('%B'), strftime_now('%z%Z|%%z')
    strftime_now('%f')|length, strftime_now(''), strftime_now('é' * 2000)|length
    ''.__class__, numbers.__len__, entry._x, {'_a': 1}._a
"""

STATEMENTS = r"""
    {% for k, (a, b) in [(1, (2, 3)), (4, 'xy')] %}{{ k }}{{ a }}{{ b }}{% endfor %}
    {% for (a,) in [[1]] %}{{ a }}{% endfor %}{% for a in 1, 2 %}{{ a }}{% endfor %}
    {% for a in [1, [2, [3]], 4] recursive %}{{ loop(a) if a is iterable else (a, loop.depth) }}{% endfor %}
    {% for a in numbers %}{% set outer = loop %}{% for b in 'xy' %}{{ outer.index }}{% endfor %}{% endfor %}
    {% for a in numbers %}{{ loop['index0'] }}{{ loop.absent }}{% endfor %}
    {% set ns = namespace(n=0) %}{% for a in numbers if ns.n < 2 %}{% set ns.n = ns.n + 1 %}{{ a }}{% endfor %}
    {% set g = numbers|select %}{{ g|first }}{{ 2 in g }}{{ g|list }}{{ g|list }}
    {% set a = [1] %}{% set b = a + [2] %}{% set c = a + [3] %}{{ a }}{{ b }}{{ c }}{{ b[:1] + [4] }}{{ b }}
    {% set a = word ~ 1 %}{% set b = a ~ 2 %}{% set c = a ~ 3 %}{{ a }}{{ b }}{{ c }}{{ b[:2] ~ 4 }}{{ b }}
    {% set ns = namespace() %}{% set ns.a, ns.b = 1, 2 %}{% set ns.c | upper %}x{% endset %}{{ ns }}
    {% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(40) }}
    {% macro f() %}{{ g() }}{{ late }}{% endmacro %}{% macro g() %}g{% endmacro %}{% set late = 1 %}{{ f() }}
    {% macro f(a, b=a + 1) %}{{ a, b, varargs, kwargs }}{% endmacro %}{{ f(1) }}{{ f(1, 2, 3, c=4) }}{{ f(b=1) }}
    {% macro f(a) %}{{ a }}{% endmacro %}{{ f(*[1]) }}{{ f(**{'a': 2}) }}{{ f(3)|length }}
    {% macro f() %}{{ caller is defined }}{% endmacro %}{{ f() }}{% call f() %}{% endcall %}
    {% set comma = joiner() %}{% for a in 'xyz' %}{{ comma() }}{{ a }}{% endfor %}
    {% set c = cycler(1, 2) %}{{ c.next() }}{{ c.current }}{{ c.next() }}{{ c.next() }}{{ c.reset() }}{{ c.current }}
    {% filter trim|replace('a', 'b') %} a {% endfilter %}{% if n: %}colon{% endif %}
    {% if false %}{{ n|unknown }}{{ n is unknown }}{% endif %}{{ n|unknown if false }}
    {{ n }}{% set n = n + 1 %}{{ n }}{% set range = 1 %}{{ range }}{% set größe = 2 %}{{ größe }}
    {#{{#}{# {% #}#}{{ {'a': {'b': 1}} }}{ {% raw %}{% if %}{# #}{% endraw %}{
"""

FAULTS = r"""
    {{ absent.a }} → 'absent' is undefined
    {{ entry.absent + 1 }} → 'absent'
    {{ 'a' + 1 }} → cannot apply '+' to str and int
    {{ +'a' }} → expected a number
    {{ 1 < 'a' }} → cannot compare int with str
    {{ 1 // 0 }} → division by zero
    {{ none|length }} → NoneType
    {{ absent|tojson }} → 'absent' is undefined
    {{ numbers|select|length }} → generator
    {{ numbers|map(attribute='a.b')|list }} → 'a'
    {{ numbers.append(1) }} → would change its object
    {{ entry.update(a=1) }} → would change its object
    {{ n|unknown }} → no filter named 'unknown'
    {{ n is unknown }} → no test named 'unknown'
    {{ word|replace('a') }} → needs the argument 'new'
    {{ word|trim(x=1) }} → unknown or repeated argument
    {{ '%s %s' % 1 }} → not enough arguments
    {{ raise_exception('No ' ~ word) }} → No Grüße
    {% for a in none %}{% endfor %} → NoneType
    {% set a, b = numbers %} → cannot unpack 5 values into 2 names
    {% set entry.b = 1 %} → namespace
    {% macro f() %}{% endmacro %}{{ f(1) }} → at most 0 arguments
    {% if n %} → 'if' lacks its 'endif'
    {% for a in b %}{% endif %} → expected 'endfor' but found 'endif'
    {% endfor %} → unknown or out of place
    {% include 'other' %} → 'include' is unknown
    {% break %} → inside a loop
    {{ n → '{{' is not closed
    {{ 'a }} → string is not closed
    {# a → comment is not closed
    {% raw %} a → endraw
    {{ }} → expected an expression
    {{ 1 + }} → expected an expression
    {{ n n }} → expected '}}'
    {{ n ? 1 }} → U+003F
    {{ '\x1' }} → lacks digits
"""


def test_expressions():
    sources = ["{{ " + line + " }}" for line in lines(EXPRESSIONS)]
    assert check(sources) == len(sources)


def test_statements():
    assert check(lines(STATEMENTS)) == len(lines(STATEMENTS))


def test_faults_name_their_line_and_cause():
    sources, causes = zip(*(line.split(" → ") for line in lines(FAULTS)), strict=True)
    replies = render(*("one\r\n{# two\n#}" + source for source in sources))
    assert check(sources) == 0
    for reply, cause in zip(replies, causes, strict=True):
        assert reply["error"].startswith("line 3: ") and cause in reply["error"]


@pytest.mark.parametrize(
    "kind, count", [("expressions", 2000), ("statements", 500), ("spacings", 1500)]
)
def test_random_programs(kind, count):
    assert check(getattr(jinja_programs, kind)(count)) > count * 0.7


def test_numbers_from_json_keep_their_digits():
    numbers = [2**63 - 1, -(2**63), 2**64 - 1, 10**30, -(10**30), 1.0, 1e100, -0.0, 1e-7, 0.1]
    sources = ["{{ a }}", "{{ a|tojson }}", "{{ a|select('integer')|list }}"]
    assert check(sources, {"a": numbers}) == len(sources)


@pytest.mark.parametrize(
    "expression",
    ["[c]", "c.upper()", "c.lower()", "c.title()", "c.casefold()", "c.swapcase()"]
    + [f"c.is{name}()" for name in ["alpha", "alnum", "decimal", "space", "lower", "upper"]],
)
def test_characters(expression):
    """Those of Unicode 3.2, which any Python and utf8proc know, but for the oddest in case."""
    odd = re.compile("GEGRAMMENI|MODIFIER|ORDINAL|PRECEDED BY|SUPERSCRIPT LATIN|GEORGIAN")
    known = [chr(code) for code in [*range(0x3100), *range(0xFB00, 0x10500)]]
    known = [one for one in known if unicodedata.ucd_3_2_0.category(one) != "Cn"]
    known = [one for one in known if not odd.search(unicodedata.name(one, ""))]
    source = "{% for c in characters %}{{ " + expression + " }}<>{% endfor %}"
    (reply,) = render(source, variables={"characters": known})
    wanted = jinja(source, {"characters": known}).split("<>")
    rows = zip(known, reply["text"].split("<>"), wanted, strict=False)
    assert not [f"{ord(one):04X}" for one, got, text in rows if got != text]


def looped(body, setup=""):
    loop = "{% for i in range(100000) %}"
    return f"{setup}{loop}{loop}{body}{{% endfor %}}{{% endfor %}}"


LONG = "{% set s = 'a' * 1000000 %}"
DOUBLED = "{% set ns = namespace(v=[0]) %}{% for i in range(60) %}{% set ns.v = [ns.v, ns.v] %}{% endfor %}"
LIMITS = {
    "source": ("x" * 1_000_001, "1000000 bytes of source"),
    "brackets": ("{{ " + "[(" * 100_000 + ")]" * 100_000 + " }}", "100 levels of nesting"),
    "blocks": ("{% if n %}" * 10_000, "100 levels of nesting"),
    "targets": ("{% set " + "(" * 100_000 + ")" * 100_000 + " %}", "100 levels of nesting"),
    "negations": ("{{ " + "not " * 100_000 + "n }}", "100 levels of nesting"),
    "alternatives": ("{{ " + "1 if n else " * 10_000 + "1 }}", "100 levels of nesting"),
    "chain": ("{{ n" + "|abs" * 100_000 + " }}", "500 levels of depth"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "500 levels of depth"),
    "recursive loop": ("{% for a in 'x' recursive %}{{ loop(a) }}{% endfor %}", "500 levels"),
    "cycle": ("{% set ns = namespace() %}{% set ns.a = ns %}{{ ns }}", "500 levels of depth"),
    "range": ("{{ range(100001) }}", "100000 items in a range"),
    "loops": (looped(""), "steps"),
    "searches": (looped("{% if 'ab' in s %}{% endif %}", LONG), "steps"),
    "comparison": (DOUBLED + "{{ ns.v == ns.v }}", "steps"),
    "output": (looped("{{ s }}", LONG), "32000000 bytes of text"),
    "repetition": ("{{ 'ab' * 10 ** 18 }}", "32000000 bytes of text"),
    "padding": ("{{ '%999999999999s' % 1 }}", "32000000 bytes of text"),
    "lists": ("{{ [1] * 10 ** 18 }}", "bytes of memory"),
    "copies": (looped("{% set t = i ~ s %}", LONG), "bytes of memory"),
    "integer": ("{{ 10 ** 10 ** 10 }}", "64 bits"),
}  # fmt: skip


@pytest.mark.parametrize("name", LIMITS)
def test_limits(name):
    source, limit = LIMITS[name]
    refused, after = render(source, "{{ n }}")
    assert "exceeds the limit of" in refused["error"] and limit in refused["error"]
    assert after["text"] == "3"


def test_text_that_grows_in_a_loop_stays_within_the_limits():
    source = (
        "{% set ns = namespace(text='', list=[]) %}{% for i in range(100000) %}"
        "{% set ns.text = ns.text ~ i %}{% set ns.list = ns.list + [i] %}{% endfor %}"
        "{{ ns.text|length }} {{ ns.list|length }}"
    )
    assert render(source)[0]["text"] == "488890 100000"


@pytest.mark.parametrize(
    "expression",
    lines("""
        s ~ ''; ('' + s + '')[::-1][::-1]; s|upper|lower; s|title|lower; s|list|join; s|trim
        s.split('?')|join; s|replace('?', ''); '%s' % s; '{}'.format(s); s|safe; s * 1
        (s|tojson)[1:-1]; ([s]|string)[2:-2]; {s: 1}|first; s|indent; s|center(1); [s]|sort|last
        strftime_now(s); '%c%s'|format(s[0], s[1:]); s.partition('|')|join
    """.replace(";", "\n")),
)  # fmt: skip
def test_text_keeps_its_origin(expression):
    (reply,) = render("({{ " + expression + " }})", variables={"s": "<|end|>"})
    assert (reply["text"], reply["origins"]) == ("(<|end|>)", "022222220")
