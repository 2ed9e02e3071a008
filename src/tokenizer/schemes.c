#include "tokenizer/schemes.h"

#include "base/memory.h"

#define ENDINGS "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define DIGIT "\\p{N}"
#define DIGITS "\\p{N}{1,3}"
#define SIGNS " ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "\\s+(?!\\S)|\\s+"
#define BREAKS "\\s*[\\r\\n]+|" SPACES
#define GPT2 "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+|" SIGNS "|" SPACES
#define WORDS(letters, digits) LEAD letters "|" digits "|" SIGNS "[\\r\\n]*|" BREAKS
#define GPT4(digits) ENDINGS "|" WORDS("\\p{L}+", digits)

/* Words that end where a capital follows a small letter. */
#define UPPER(but) "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}" but "]"
#define LOWER(but) "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}" but "]"
#define CASED(but, ending) \
    LEAD UPPER(but) "*" LOWER(but) "+" ending "|" LEAD UPPER(but) "+" LOWER(but) "*" ending
#define GPT4O(ending, digits) CASED("", ending) "|" digits "|" SIGNS "[\\r\\n/]*|" BREAKS

#define KANJI_AND_KANA "[\\u4E00-\\u9FA5\\u3040-\\u30FF]+"
#define DEEPSEEK_ASIAN "[\\u0800-\\u9FA5\\uAC00-\\uD7FF]+"
#define DEEPSEEK_WORDS \
    "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+"
/* The letters that have a case, in the version of Unicode that it was trained with. */
#define DEEPSEEK_LETTERS                                                                         \
    "A-Za-z\\u00B5\\u00C0-\\u00D6\\u00D8-\\u00F6\\u00F8-\\u01BA\\u01BC-\\u01BF\\u01C4-\\u0293"   \
    "\\u0295-\\u02AF\\u0370-\\u0373\\u0376\\u0377\\u037B-\\u037D\\u037F\\u0386\\u0388-\\u038A"   \
    "\\u038C\\u038E-\\u03A1\\u03A3-\\u03F5\\u03F7-\\u0481\\u048A-\\u052F\\u0531-\\u0556"         \
    "\\u10A0-\\u10C5\\u13A0-\\u13F5\\u13F8-\\u13FD\\u1C90-\\u1CBA\\u1CBD-\\u1CBF\\u1D00-\\u1D2B" \
    "\\u1D6B-\\u1D77\\u1D79-\\u1D9A\\u1E00-\\u1F15\\u1F18-\\u1F1D\\u1F20-\\u1F45\\u1F48-\\u1F4D" \
    "\\u1F50-\\u1F57\\u1F59\\u1F5B\\u1F5D\\u1F5F-\\u1F7D\\u1F80-\\u1FB4\\u1FB6-\\u1FBC\\u1FBE"   \
    "\\u1FC2-\\u1FC4\\u1FC6-\\u1FCC\\u1FD0-\\u1FD3\\u1FD6-\\u1FDB\\u1FE0-\\u1FEC\\u1FF2-\\u1FF4" \
    "\\u1FF6-\\u1FFC\\u2102\\u2107\\u210A-\\u2113\\u2115\\u2119-\\u211D\\u2124\\u2126\\u2128"    \
    "\\u212A-\\u212D\\u212F-\\u2134\\u2139\\u213C-\\u213F\\u2145-\\u2149\\u214E\\u2183\\u2184"   \
    "\\u2C00-\\u2C7B\\u2C7E-\\u2CE4\\u2CEB-\\u2CEE\\u2CF2\\u2CF3\\uA640-\\uA66D\\uA680-\\uA69B"  \
    "\\uA722-\\uA76F\\uA771-\\uA787\\uA78B-\\uA78E\\uAB70-\\uABBF\\uFB00-\\uFB06\\uFB13-\\uFB17" \
    "\\uFF21-\\uFF3A\\uFF41-\\uFF5A\\x{10400}-\\x{1044F}\\x{104B0}-\\x{104D3}"                   \
    "\\x{104D8}-\\x{104FB}\\x{10C80}-\\x{10CB2}\\x{10CC0}-\\x{10CF2}\\x{118A0}-\\x{118DF}"       \
    "\\x{1E900}-\\x{1E943}"
#define BLOOM " ?[^(\\s|.,!?\\u2026\\u3002\\uFF0C\\u3001\\u0964\\u06D4\\u060C)]+"
#define RUN(count) "\\s{" #count "}(?!\\S)|"

enum { LIKE_LLAMA3 = SCHEME_ADDS_BOS | SCHEME_IGNORES_MERGES };

static const scheme schemes[] = {
    {" default ", 0, {"[\\p{P}$+<=>^~|]+", GPT2, "\\p{N}+", "[0-9]{3}"}},
    {" falcon ", 0, {"[\\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"}},
    {" gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 "
     "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code ",
     0,
     {GPT2}},
    {" smollm starcoder refact command-r codeshell exaone minerva-7b mellum2 ", 0, {DIGIT, GPT2}},
    {" llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2 ",
     LIKE_LLAMA3,
     {GPT4(DIGITS)}},
    {" glm4 glm5 ", SCHEME_IGNORES_MERGES, {GPT4(DIGITS)}},
    {" dbrx smaug-bpe chatglm-bpe ", 0, {GPT4(DIGITS)}},
    {" qwen2 deepseek-r1-qwen f2llmv2 ", SCHEME_NFC, {GPT4(DIGIT)}},
    {" stablelm2 hunyuan solar-open kormo megrez domyn-edge grok-2 ", 0, {GPT4(DIGIT)}},
    {" qwen35 ",
     SCHEME_OWN_NFC,
     {ENDINGS "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" BREAKS}},
    {" minicpm5 ", SCHEME_IGNORES_MERGES, {DIGITS, GPT4("\\p{N}+")}},
    {" laguna ", 0, {"[^\\n]+|\\n+", GPT4(DIGIT)}},
    {" ufakzeka ", 0, {WORDS("\\p{L}+", DIGIT)}},
    {" k2-horizon ", 0, {ENDINGS "|" WORDS("[\\p{L}\\p{M}\\u200C\\u200D]+", DIGITS)}},
    {" bailingmoe bailingmoe2 llada-moe ",
     0,
     {ENDINGS "|" LEAD "\\p{L}+|\\p{N}|" SIGNS "[\\r\\n]*|\\s*[\\r\\n]|" SPACES}},
    {" seed-coder ", 0, {ENDINGS "|" LEAD "\\p{L}+|\\p{N}|" SIGNS "|" BREAKS}},
    {" exaone-moe ",
     0,
     {ENDINGS "|" LEAD "\\p{L}[\\p{L}\\p{M}]*(?: \\p{L}[\\p{L}\\p{M}]*)*|\\p{N}|" SIGNS
              "[\\r\\n/]?|\\s*[\\r\\n]|" SPACES}},
    {" jais-2 ",
     0,
     {ENDINGS "|" LEAD "\\p{L}+|" DIGITS "|" SIGNS "[\\r\\n]*|\\s*[\\r\\n]+|" RUN(512) RUN(256)
          RUN(128) RUN(64) RUN(32) RUN(16) RUN(8) RUN(4) "\\s{1,2}(?!\\S)|\\s"}},
    {" tekken pixtral ", LIKE_LLAMA3, {GPT4O("", DIGIT)}},
    {" tekken-num3 ", LIKE_LLAMA3, {GPT4O("", DIGITS "(?=(?:\\p{N}{3})*(?!\\p{N}))|\\p{N}{1,2}")}},
    {" gpt-4o llama4 kanana2 talkie minimax-m2 ", 0, {GPT4O(ENDINGS "?", DIGITS)}},
    {" inkling2 granite-embed-multi-97m ", SCHEME_IGNORES_MERGES, {GPT4O(ENDINGS "?", DIGITS)}},
    {" youtu ",
     SCHEME_IGNORES_MERGES,
     {"[\\uAC00-\\uD7A3\\u3131-\\u318E]+|[\\uFF01\\u2026\\u201C\\u201D\\u2018\\u2019\\u2014\\uFF1A"
      "\\uFF1B\\uFF0C\\u3001-\\u303F\\uFE30-\\uFE4F]+|[\\u3105-\\u312F]+|" KANJI_AND_KANA,
      GPT4O(ENDINGS "?", DIGIT)}},
    {" kimi-k2 ",
     0,
     {"\\p{Han}+|" CASED("&&[^\\p{Han}]", ENDINGS "?") "|" DIGITS "|" SIGNS "[\\r\\n]*|" BREAKS}},
    {" flint ",
     0,
     {DIGITS, KANJI_AND_KANA, CASED("", ENDINGS "?") "| ?[\\p{P}\\p{S}]+[\\r\\n]*|" BREAKS}},
    {" deepseek-v3 hunyuan-dense joyai-llm hy_v4 ",
     0,
     {DIGITS, KANJI_AND_KANA, DEEPSEEK_WORDS "[\\r\\n]*|" BREAKS}},
    {" spark2_5 ", 0, {DIGITS, KANJI_AND_KANA, DEEPSEEK_WORDS "|[\\r\\n]|" SPACES, DIGIT}},
    {" deepseek-coder ", 0, {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", DEEPSEEK_ASIAN, DIGIT}},
    {" deepseek-llm ",
     0,
     {"[\\r\\n]", "\\s?[" DEEPSEEK_LETTERS "]+",
      "\\s?[!-/:-~\\uFF01-\\uFF0F\\uFF1A-\\uFF5E\\u2018-\\u201F\\u3000-\\u3002]+", "\\s+$",
      DEEPSEEK_ASIAN, "\\p{N}+"}},
    {" bloom poro-chat gpt3-finnish ", 0, {BLOOM}},
    {" viking ", 0, {BLOOM, DIGIT}},
    {" gemma4 granite-embed-multi-311m ", SCHEME_PIECES | SCHEME_ADDS_BOS},
    {" sarvam-moe domyn-small ", SCHEME_PIECES},
};

const scheme *schemes_find(const char *name) {
    size_t size = strlen(name);
    for (size_t i = 0; i < COUNT_OF(schemes); i++)
        for (const char *at = schemes[i].names + 1; *at; at += strcspn(at, " ") + 1)
            if (strcspn(at, " ") == size && memcmp(at, name, size) == 0)
                return &schemes[i];
    return NULL;
}

/* Early files have no name, and Ollama writes "default" for what it splits by its own code. */
const scheme *schemes_recognize(const token_table *tokens) {
    static const struct {
        int32_t id;
        const char *spelling, *name;
    } marks[] = {
        {3, "[INST]", "tekken"},
        {3, "<repo_name>", "smollm"},
        {128009, "<|eot_id|>", "llama-bpe"},
        {151329, "<|endoftext|>", "glm4"},
        {151643, "<|endoftext|>", "qwen2"},
        {151643, "<｜end▁of▁sentence｜>", "qwen2"},
        {154820, "<|endoftext|>", "glm4"},
        {199999, "<|endoftext|>", "gpt-4o"},
        {200000, "<|begin_of_text|>", "llama4"},
        {248044, "<|endoftext|>", "qwen35"},
    };
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        if (vocabulary_has(tokens, marks[i].id) &&
            slice_equals(vocabulary_spelling(tokens, marks[i].id), marks[i].spelling))
            return schemes_find(marks[i].name);
    return schemes_find("default");
}
