// Colours for code: comments, strings, numbers and keywords. One rough rule serves each kind of
// language, and the text itself is never changed.

const MAX_LENGTH = 20000; // longer code stays plain

const SLASHES = String.raw`\/\/.*|\/\*[^]*?(?:\*\/|$)`;
const COMMENTS = new Map(
  [
    [SLASHES, "c h cpp c++ cs csharp cuda css dart go java javascript js json jsx kotlin php rust rs scala swift ts tsx typescript wgsl zig"],
    [String.raw`(?<!\S)#.*`, "bash cmake dockerfile julia make makefile perl powershell py python r rb ruby sh shell toml yaml yml zsh"],
    [String.raw`--.*`, "haskell lua sql"],
  ].flatMap(([comment, names]) => names.split(" ").map((name) => [name, comment])),
);
const STRING = String.raw`"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n]){0,200}'|` + "`[^`]*`";
const KEYWORDS = new Set(
  `and as async await bool break case catch char class const continue def default defer del do done
  double elif else end enum except export extends false False fi finally float fn for from func
  function if impl import in include int interface is lambda let long match mut namespace new nil
  None not null or package pass private pub public raise return self static struct switch then this
  throw trait true True try type typedef use using var void while with yield
  AND AS BY CREATE DELETE FROM GROUP INSERT INTO JOIN LIMIT NOT NULL ON OR ORDER SELECT SET TABLE
  UPDATE VALUES WHERE`.split(/\s+/),
);

/** Pairs of a kind, which is null for plain text, and a text. The texts, joined, are the code. */
export function highlight(code, language) {
  const comment = COMMENTS.get(language.toLowerCase());
  if (!comment || code.length > MAX_LENGTH) return [[null, code]];
  const pattern = new RegExp(String.raw`(${comment})|(${STRING})|(\d[\w.]*)|[A-Za-z_]\w*`, "g");
  const tokens = [];
  let done = 0;
  for (const { 0: text, 1: isComment, 2: isString, 3: isNumber, index } of code.matchAll(pattern)) {
    const end = index + text.length;
    const word = KEYWORDS.has(text) ? "keyword" : code[end] === "(" && "call";
    const kind = isComment ? "comment" : isString ? "string" : isNumber ? "number" : word;
    if (!kind) continue;
    tokens.push([null, code.slice(done, index)], [kind, text]);
    done = end;
  }
  return [...tokens, [null, code.slice(done)]];
}
