#include "tokenizer/additions.h"

#include "base/memory.h"
#include "base/utf8.h"

#define CONFIG_FILE "tokenizer_config.json"
#define MAP_FILE "special_tokens_map.json"
#define IDS_FILE "added_tokens.json"
#define EXTRA_KEY "extra_special_tokens"
#define OLDER_EXTRA_KEY "additional_special_tokens"

/* A token that a file gives with an id, which only decides the order. */
typedef struct numbered_token {
    int64_t id;
    const char *content;
    const json_object *flags; /* or NULL */
} numbered_token;

typedef struct reader {
    added_tokens *added;
    const normalizer *rules;
    ingle_error *error;
    json_object *specials; /* by content, in the order that they are added; each with its flags */
} reader;

static slice slice_of(const char *text) {
    return (slice){text, strlen(text)};
}

/* Some name an ordinary character as their padding, and that must stay text that users can write.
 */
static bool add(const reader *self, const char *content, const json_object *flags, bool special) {
    slice text = slice_of(content);
    uint32_t code;
    added_token token = {0};
    bool flagged = false;
    if (!settings_text(flags, "content", &text, self->error) || /* which may hold a NUL */
        !settings_flag(flags, "special", &flagged, self->error))
        return false;
    special |= flagged;
    token.normalized = !special;
    if (text.size && utf8_decode(text.data, text.size, &code) == (int)text.size)
        special &= vocabulary_find(self->added->entries, text) < 0;
    if (utf8_valid_size(text.data, text.size) < text.size || text.size > SETTINGS_MAX_TEXT_BYTES)
        return error_set(self->error, INGLE_ERROR_FORMAT,
                         "an added token must be Unicode text of up to %d bytes",
                         SETTINGS_MAX_TEXT_BYTES);
    return added_read_flags(&token, flags, self->error) &&
           added_add(self->added, text, token, special, self->rules, self->error);
}

/* ---- Special tokens, which the files give by their roles ------------------------------------- */

/* A token is a string, or an object with a "content". Anything else is no token. */
static bool note_special(const reader *self, json_object *token) {
    const char *content = json_object_is_type(token, json_type_string)
                              ? json_object_get_string(token)
                              : json_get_string(token, "content");
    return !content || json_get(self->specials, content) ||
           json_put(self->specials, content, json_object_get(token)) || error_memory(self->error);
}

static bool note_members(const reader *self, const json_object *object, const char *key_suffix) {
    if (!json_object_is_type(object, json_type_object))
        return true;
    json_object_iter member;
    json_object_object_foreachC(object, member) {
        if (string_ends_with(member.key, key_suffix) && !note_special(self, member.val))
            return false;
    }
    return true;
}

static bool note_items(const reader *self, const json_object *list) {
    for (size_t i = 0; i < json_length(list); i++)
        if (!note_special(self, json_object_array_get_idx(list, i)))
            return false;
    return true;
}

/* The map's roles replace the configuration's, and its lists only fill in. */
static bool note_specials(const reader *self, json_object *config, const json_object *map) {
    static const char *const roles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    for (size_t i = 0; i < COUNT_OF(roles); i++) {
        json_object *token;
        if (!json_object_object_get_ex(map, roles[i], &token))
            token = json_get(config, roles[i]);
        if (!note_special(self, token))
            return false;
        if (config)
            json_object_object_del(config, roles[i]);
    }
    json_object *extra = json_get(config, EXTRA_KEY), *map_extra = json_get(map, EXTRA_KEY);
    if (!note_members(self, map, "_token") || !note_members(self, config, "_token") ||
        !note_members(self, extra, "") || !note_members(self, map_extra, ""))
        return false;
    if (!json_length(extra))
        extra = json_get(config, OLDER_EXTRA_KEY);
    if (!extra && !json_length(map_extra))
        extra = json_get(map, OLDER_EXTRA_KEY);
    return note_items(self, extra) && note_items(self, map_extra);
}

static bool add_specials(const reader *self) {
    json_object_iter token;
    json_object_object_foreachC(self->specials, token) {
        if (!added_find(self->added, slice_of(token.key)) && !add(self, token.key, token.val, true))
            return false;
    }
    return true;
}

/* ---- Tokens that the files give with ids ----------------------------------------------------- */

static int compare_ids(const void *first, const void *second) {
    const numbered_token *a = first, *b = second;
    return (a->id > b->id) - (a->id < b->id);
}

/* `listing` is {id: token}, which may change the flags of tokenizer.json's tokens; or else the
 * older {content: id}, which may not. */
static bool add_numbered(const reader *self, const json_object *listing, bool is_older) {
    if (!json_object_is_type(listing, json_type_object))
        return true;
    numbered_token *tokens =
        mem_array((size_t)json_object_object_length(listing) + 1, sizeof *tokens);
    if (!tokens)
        return error_memory(self->error);
    size_t count = 0;
    json_object_iter member;
    json_object_object_foreachC(listing, member) {
        tokens[count++] =
            is_older ? (numbered_token){json_object_get_int64(member.val), member.key}
                     : (numbered_token){strtoll(member.key, NULL, 10),
                                        json_get_string(member.val, "content"), member.val};
    }
    qsort(tokens, count, sizeof *tokens, compare_ids);
    const token_table *entries = self->added->entries;
    int64_t first_own = (int64_t)entries->indexed_count, first_free = self->added->next_id;
    bool ok = true;
    for (const numbered_token *token = tokens; ok && token < tokens + count; token++) {
        if (!token->content) {
            ok = error_set(self->error, INGLE_ERROR_FORMAT, "a token lacks its \"content\"");
            continue;
        }
        bool is_known = added_find(self->added, slice_of(token->content));
        if (!is_older || !(is_known || (token->id >= first_own && token->id < first_free)))
            ok = add(self, token->content, token->flags,
                     !is_known && json_get(self->specials, token->content));
    }
    free(tokens);
    return ok;
}

/* The other two files count only if the configuration is too old to list the added tokens. */
bool additions_read(added_tokens *added, const normalizer *rules, const char *folder,
                    ingle_error *error) {
    reader self = {added, rules, error, json_object_new_object()};
    json_object *config = NULL, *map = NULL, *ids = NULL;
    bool ok = (self.specials || error_memory(error)) &&
              json_read_object(folder, CONFIG_FILE, false, &config, error);
    const json_object *listed = json_get(config, "added_tokens_decoder");
    ok = ok && (listed || (json_read_object(folder, MAP_FILE, false, &map, error) &&
                           json_read_object(folder, IDS_FILE, false, &ids, error)));
    if (ok && !(note_specials(&self, config, map) &&
                add_numbered(&self, listed ? listed : ids, !listed) && add_specials(&self)))
        ok = error_prefix(error, "%s",
                          listed ? CONFIG_FILE : CONFIG_FILE ", " MAP_FILE " or " IDS_FILE);
    json_object_put(self.specials);
    json_object_put(config);
    json_object_put(map);
    json_object_put(ids);
    return ok;
}
