// The worker that runs highlight.js. Given [code, language], it says "started", and then answers with
// pairs of a class and a text.

import hljs from "./lib/highlight.js";

const ESCAPES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#x27;": "'" };

hljs.configure({ classPrefix: "hl-", hideUpgradeWarningAcceptNoSupportOrSecurityUpdates: true });

/** highlight.js writes HTML, which is taken apart here and never parsed. */
function colour(code, language) {
  const markup = hljs.highlight(language, code, true).value;
  const open = [];
  const tokens = [];
  for (const [piece, kind] of markup.matchAll(/<span class="([^"]*)">|<\/span>|[^<]+/g)) {
    if (kind !== undefined) open.push(kind.startsWith("hl-") ? kind : null);
    else if (piece === "</span>") open.pop();
    else tokens.push([open.findLast(Boolean), piece.replace(/&[#\w]+;/g, (escape) => ESCAPES[escape])]);
  }
  return tokens;
}

onmessage = ({ data: [code, language] }) => {
  postMessage("started");
  postMessage(hljs.getLanguage(language) ? colour(code, language) : []);
};
