"""The page's Markdown, against markdown-it's Python port; its formulas; and its code's colours."""

import html
import random
import re

import pytest
from markdown_it import MarkdownIt

import chromium
from chat_page import NO_LONG_TIMERS
from puppets import asked, puppet
from serving import serve

ORACLE = MarkdownIt("commonmark", {"breaks": True, "html": False}).enable(
    ["table", "strikethrough"]
)
# Blocks are coloured in turn, so `coloured()` waits for all that were shown before it.
PREPARE = """async () => {
    await (await import("/page/libraries.js")).loadLibrary("katex");
    const { MarkdownView } = await import("/page/markdown.js");
    window.shown = (text) => {
        const view = new MarkdownView("text");
        view.show(text);
        return view;
    };
    window.coloured = () => new Promise((resolve) => {
        const { element } = shown("```c\\nreturn;\\n```");
        new MutationObserver(resolve).observe(element, { subtree: true, childList: true });
    });
}"""
# Shows each text in pieces of `step` characters, as a stream would.
RENDER = """async ([texts, step]) => {
    const { MarkdownView } = await import("/page/markdown.js");
    const views = texts.map((text) => {
        const view = new MarkdownView("text");
        for (let end = step; end < text.length; end += step) view.show(text.slice(0, end));
        view.show(text);
        return view;
    });
    await coloured();
    return views.map((view) => {
        for (const header of view.element.querySelectorAll("header")) header.remove();
        return view.element.innerHTML;
    });
}"""
# How many elements are made while a text is shown line by line, and how many are left.
COUNT = """async (text) => {
    const { MarkdownView } = await import("/page/markdown.js");
    const view = new MarkdownView("text"), lines = text.split("\\n");
    let made = 0;
    const create = document.createElement.bind(document);
    document.createElement = (tag) => (made++, create(tag));
    for (let count = 1; count <= lines.length; count++) {
        view.show(lines.slice(0, count).join("\\n"));
        if (count % 10 === 0) await coloured();
    }
    delete document.createElement;
    return [made, view.element.querySelectorAll("*").length];
}"""
DOCUMENTS = [
    "# One #\n## *Two*\n####### seven\n#none\n\nTitle\n===\nUnder\n---\n\n***\n- - -",
    "a *b* __c__ ***d*** ~~e~~ snake_case_name 2 * 3 * 4 **bold:** text \\*plain\\* ~5",
    "`a` `` b`c `` and `<b>&</b>` `unclosed *x*",
    "[a *b*](https://a.example/x_(y) 'title') <https://b.example/> <me@c.example> [none]",
    "1. one\n2. two\n   - in\n   - more\n\n     ```c\n     x;\n\n     \ty();\n     ```\n3. end",
    "7) seven\n8) eight\n\n- a\n\n- b\n* c\nlazy\n+ d\n\t+ tabbed",
    "Steps:\n1. first\n\nIn\n1984. it was\n-not a list",
    "> quote\nlazy\n> - item\n>\n> > deeper\n\nafter",
    "````md\n```js\nx\n```\n````\n\n~~~\nopen to the end\n\n# still code",
    "text\n\n    indented\n\n      code\nback",
    "Before\n| a | b | c |\n|:-:|--:|---|\n| `x` | y \\| z | **w** |\n\na | b\n-- | -:\n1 | 2",
    "| a | b |\n|---|---|\n| short |\n| 1 | 2 | long |",
    "- a\r\n- b\r\n\r\n```\r\nx\r\n```\r\none\r\n\r\ntwo\rlines\r\n\r\n1. a\r\n\r\n2. b\r\n",
    "AT&amp;T &copy; &#x41; &nope; [ref] and [x][ref]\n\nmore\n\nmore\n\n[ref]: https://a.example/",
    "日本語の**強調**です。 🦩*x*🦩 <div onclick=x>\r\nnext",
]


@pytest.fixture(scope="module")
def tab(browser):
    with serve(puppet({asked(): "Hello."})) as server, chromium.profile(browser) as profile:
        page = profile.new_page()
        page.add_init_script(NO_LONG_TIMERS)
        page.goto(server.url)
        page.evaluate(PREPARE)
        yield page


@pytest.fixture
def render(tab):
    return lambda texts, step=10**9: tab.evaluate(RENDER, [texts, step])


def outline(markup):
    """Tags, text, addresses, alignment and first numbers, without what only serves the looks."""
    markup = re.sub(r"</?(div|span)\b[^>]*>", "", markup)
    markup = re.sub(r'(<t[hd]) (?:class="|style="text-align:)', r'\1 align="', markup)
    markup = re.sub(r' (class|title|target|rel|tabindex|style)="[^"]*"| /(?=>)', "", markup)
    parts = re.split(r"(<pre>.*?</pre>)", markup, flags=re.S)
    parts[::2] = [part.replace("\n", "") for part in parts[::2]]
    return html.unescape("".join(parts).replace("\n</code></pre>", "</code></pre>"))


def test_documents_whole_and_streamed(render):
    for text, whole, streamed in zip(
        DOCUMENTS, render(DOCUMENTS), render(DOCUMENTS, 1), strict=True
    ):
        assert outline(whole) == outline(ORACLE.render(text))
        assert streamed == whole


def test_random_blocks_stream_to_what_they_are_whole(render):
    rng = random.Random(2)
    starts = ["", "", "", "  ", "   ", "    ", "- ", "1. ", "> ", "- [x] "]
    ends = ["", "", "a", "*b*", "```c", "```", "if (1)", "a|b", "-|-", "-|-:", "-", "# h", "$$"]

    def line():
        return "".join([*rng.choices(starts, k=rng.randrange(3)), rng.choice(ends)])

    texts = [rng.choice(["\n", "\r\n"]).join(line() for _ in range(10)) for _ in range(100)]
    for text, whole, streamed in zip(texts, render(texts), render(texts, 1), strict=True):
        assert streamed == whole, text


@pytest.mark.parametrize(
    "start, line",
    [
        ("", "- *a* `b`"),
        ("1. top\n", "   - *a* `b`"),
        ("a|b\n-|-\n", "*a*|`b`"),
        ("```c\n", "if (f(1)) return 2;"),
        ("", "> # *a* `b`"),
    ],
)
def test_a_long_block_is_not_made_anew_as_it_grows(tab, start, line):
    made, left = tab.evaluate(COUNT, start + f"{line}\n" * 100)
    assert 200 < left <= made < 5 * left


def test_settled_blocks_are_not_read_again(tab):
    text = "A paragraph, of which there are many.\n\n" * 200
    read = tab.evaluate(
        """async (text) => {
            const { MarkdownView } = await import("/page/markdown.js");
            const view = new MarkdownView("text"), { split } = String.prototype;
            let read = 0;
            String.prototype.split = function (...how) {
                read += this.length;
                return split.apply(this, how);
            };
            for (let end = 40; end <= text.length; end += 40) view.show(text.slice(0, end));
            String.prototype.split = split;
            return read;
        }""",
        text,
    )
    assert len(text) < read < 10 * len(text)


def formulas(markup):
    return [html.unescape(tex) for tex in re.findall(r"<annotation[^>]*>(.*?)</", markup, re.S)]


def test_formulas_are_typeset(render):
    """KaTeX gives a vector's arrow a style, which must not break the page's policy."""
    cases = {
        "$x^*$, $y^*$ or $\\{a\\}$": ["x^*", "y^*", r"\{a\}"],
        r"So \[ a_1 \, *b* \] and \(c_1\), the $n$th, $ k + 1 $": [
            r" a_1 \, *b* ",
            "c_1",
            "n",
            " k + 1 ",
        ],
        "So:\n$$\na\n- b\n=\nc\n$$\n*b*": ["\na\n- b\n=\nc\n"],
        "1. Then\n   \\[\n   \\vec{v}\n   \\]\n2. $5 + x$": ["\n\\vec{v}\n", "5 + x"],
        "a|b\n-|-\n$x_1$|$$y_2$$": ["x_1", "y_2"],
        "|a|b|\n|-|-|\n|$P(a|b)$|$|x|$|\n|5$|6$|\n|$A|$B|": ["P(a|b)", "|x|"],
        r"$\begin{alignedat}{2}a\end{alignedat}$": [r"\begin{alignedat}{2}a\end{alignedat}"],
        r"\begin{align} a &= b \end{align}": [r"\begin{align} a &= b \end{align}"],
    }
    shown = render(list(cases))
    assert [formulas(each) for each in shown] == list(cases.values())
    assert render(list(cases), 1) == shown


def test_what_is_no_formula_stays_as_it_was_written(render):
    texts = [
        "$5 and $10",
        "From $5-$7, or 5 $ and 10 $, or $20,000 to US$ 30,000",
        "echo $HOME/$USER ${a}${b}",
        "Prices are $$ or $$$",
        r"$\nonsense{*a*}$ and $\def\a{b}\a$",
        "$$\n\\frac{a_1}{b_",
        r"$\begin{alignedat}{999999999}a\end{alignedat}$",
    ]
    for text, shown in zip(texts, render(texts), strict=True):
        assert outline(shown) == f"<p>{text}</p>".replace("\n", "")
    hostile = r"$\href{javascript:x}{a} \includegraphics{http://localhost:9/a} \htmlClass{box}{b}$"
    assert not re.search('<(a|img) |class="[^"]*box', render([hostile])[0])


def test_breaks_tasks_and_linked_images(render):
    cases = {
        r"\[1\] and \[2\] in main.py": "<p>[1] and [2] in main.py</p>",
        "a<br>b<BR/>c `<br>`": "<p>a<br>b<br>c <code><br></code></p>",
        "- [x] a": '<ul><li><input type="checkbox" disabled="" checked="">a</li></ul>',
        "[![a](http://a.example)](http://b.example)": (
            '<p><a href="http://b.example">Image: a</a></p>'
        ),
    }
    assert [outline(shown) for shown in render(list(cases))] == list(cases.values())


def test_code_is_coloured_and_keeps_its_text(tab, render):
    code = 'if (a < b && c) return "</span>&amp;\'"; // <b>'
    languages = tab.evaluate(
        "import('/page/lib/highlight.js').then((m) => m.default.listLanguages())"
    )
    names = ["C", "js", "html", "python", "__proto__", *languages[::12]]
    shown = render([f"```{name}\n{code}\n```" for name in names])
    assert {outline(each) for each in shown} == {f"<pre><code>{code}</code></pre>"}
    assert '<span class="hl-keyword">return</span>' in shown[0]


def test_code_that_takes_too_long_to_colour_stays_plain(tab):
    """The first block's time is up at once, and the next one's never."""
    code = "$x =~ s/" + r"\a" * 80
    shown = tab.evaluate(
        """async (text) => {
            await coloured();
            const set = setTimeout;
            window.setTimeout = (work) => ((window.setTimeout = set), set(work, 0));
            const { element } = shown(text);
            await coloured();
            return element.querySelector("code").innerHTML;
        }""",
        f"```perl\n{code}\n```",
    )
    assert shown == f"<span>{code}</span>"


def test_lines_are_not_read_again_without_end(render):
    few, many = render(["[a]: http://a\n" * count + "\nb\nc" for count in (200, 2000)])
    assert (few, many) == ("<p>b<br>c</p>", "<p>b</p><p>c</p>")


def test_only_safe_addresses_become_links(render):
    unsafe = [
        "javascript:alert(1)",
        "JaVaScRiPt:x",
        "\x01javascript:x",
        "java\\script:x",
        "vbscript:x",
    ]
    unsafe += [
        "data:text/html,x",
        "file:///etc/passwd",
        "blob:null/b",
        "/metrics",
        "//a.example",
    ]
    texts = [form % address for address in unsafe for form in ("[a](%s)", "![a](<%s>)", "<%s>")]
    assert not any(re.search("<(a|img) ", shown) for shown in render(texts))
    [shown] = render(['(see https://a.example/x_y_z). [q](https://a.example/"onclick="x)'])
    assert re.findall('href="(.*?)"', shown) == [
        "https://a.example/x_y_z",
        "https://a.example/%22onclick=%22x",
    ]


def test_extreme_texts_end_and_nest_within_the_limit(render):
    units = [
        "[",
        "![a](",
        "*a ",
        "a* ",
        "> ",
        "- ",
        "`a``",
        "<a:",
        "\\(",
        "|",
        "-",
        "\t",
        "http://)",
        "$a",
    ]
    texts = [unit * (size // len(unit)) + "end" for unit in units for size in (3000, 40000)]
    texts += [
        "*a " * 1000 + "end" + " a*" * 1000,
        "a|" * 999 + "\n" + "-|" * 999 + "\n|" * 999 + "end",
    ]
    for shown in render(texts):
        assert "end" in shown
        assert not re.search(r"(<(blockquote|ul><li|em)>[^<]*){33}", shown) and len(shown) < 10**6
