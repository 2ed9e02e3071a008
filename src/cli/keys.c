#include "base/memory.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/flags.h"
#include "cli/key_tables.h"
#include "cli/spelling.h"
#include "server/key_admin.h"
#include "server/key_settings.h"

#include <math.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

typedef struct keys_settings {
    json_object *key; /* the settings of a key that were given */
    int32_t days, entries;
    bool as_json;
} keys_settings;

static bool means_none(const char *value) {
    return strcasecmp(value, "none") == 0 || strcasecmp(value, "unlimited") == 0;
}

static bool put_null(json_object *object, const char *name, ingle_error *error) {
    return json_object_object_add(object, name, NULL) == 0 || error_memory(error);
}

/* The field of each of these is the object of settings. */

static bool flag_admin(const flag *self, const char *value, void *field, ingle_error *error) {
    json_object *is_admin = json_object_new_boolean(strcmp(self->name, "admin") == 0);
    return (json_put(*(json_object **)field, "admin", is_admin) || error_memory(error)) &&
           flag_switch(self, value, &(bool){0}, error);
}

static bool flag_expiry(const flag *self, const char *value, void *field, ingle_error *error) {
    return json_put_string(*(json_object **)field, self->name, value) || error_memory(error);
}

static bool flag_limit(const flag *self, const char *value, void *field, ingle_error *error) {
    json_object *settings = *(json_object **)field;
    char name[32], *unit;
    snprintf(name, sizeof name, "%s", self->name);
    for (char *dash; (dash = strchr(name, '-'));)
        *dash = '_';
    if (means_none(value))
        return put_null(settings, name, error);
    double number = strtod(value, &unit);
    double scale = !*unit ? 1 : !strcasecmp(unit, "k") ? 1e3 : !strcasecmp(unit, "m") ? 1e6 : 0;
    number *= scale;
    if (!(number >= 1 && number <= KEY_SETTINGS_MAX_LIMIT) || fabs(number - round(number)) > 1e-6)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "takes a whole number from 1 to 10^15, such as 5000, 200k or 1.5M, or "
                         "none for no limit; not '%s'",
                         value);
    return json_put_integer(settings, name, llround(number)) || error_memory(error);
}

static bool flag_models(const flag *self, const char *value, void *field, ingle_error *error) {
    json_object *settings = *(json_object **)field;
    if (strcasecmp(value, "all") == 0 || strcmp(value, "*") == 0)
        return put_null(settings, self->name, error);
    bool ok = json_get(settings, "models") || json_put(settings, "models", json_object_new_array());
    for (const char *rest = value; ok && *(rest += strspn(rest, ", "));) {
        size_t size = strcspn(rest, ",");
        while (rest[size - 1] == ' ')
            size--;
        ok = json_append(json_get(settings, "models"), json_object_new_string_len(rest, (int)size));
        rest += size;
    }
    if (ok && (!json_length(json_get(settings, "models")) || means_none(value)))
        return error_set(error, INGLE_ERROR_ARGUMENT, "takes names of models, or all");
    return ok || error_memory(error);
}

#define KEY offsetof(keys_settings, key)

static const flag setting_flags[] = {
    {"admin", NULL, flag_admin, KEY, "Let it manage keys and models over HTTP"},
    {"no-admin", NULL, flag_admin, KEY, "Take that away"},
    {"expires", "WHEN", flag_expiry, KEY,
     "After a time such as 30d or 12h, at a date in UTC such as 2030-01-31, or never (the "
     "default)"},
    {"requests-per-minute", "N", flag_limit, KEY,
     "In any 60 seconds. Each limit takes a number such as 200k, or none (the default)"},
    {"tokens-per-minute", "N", flag_limit, KEY, "Of prompts and answers, in any 60 seconds"},
    {"tokens-per-day", "N", flag_limit, KEY, "In a day, from midnight UTC"},
    {"tokens-per-month", "N", flag_limit, KEY, "In a calendar month"},
    {"max-concurrent", "N", flag_limit, KEY, "Requests under way at once"},
    {"models", "NAME,...", flag_models, KEY,
     "The only models and adapters that it may use, or all (the default)"},
    {0},
};

static const flag usage_flags[] = {
    {"days", "N", flag_integer, offsetof(keys_settings, days),
     "How many, ending today (default: 30)", 1, KEY_ADMIN_MAX_DAYS},
    {0},
};

static const flag audit_flags[] = {
    {"limit", "N", flag_integer, offsetof(keys_settings, entries),
     "How many of the latest changes (default: 100)", 1, KEY_ADMIN_MAX_ENTRIES},
    {0},
};

static const flag output_flags[] = {
    {"json", NULL, flag_switch, offsetof(keys_settings, as_json), "Print JSON"},
    {0},
};

static const char *const actions[] = {
    [KEY_CREATE] = "create", [KEY_SET] = "set",   [KEY_ROTATE] = "rotate", [KEY_REVOKE] = "revoke",
    [KEY_SHOW] = "show",     [KEY_LIST] = "list", [KEY_USAGE] = "usage",   [KEY_AUDIT] = "audit",
};

static bool read_action(const char *word, key_action *action, ingle_error *error) {
    spelling guess = {.typed = word};
    for (size_t i = 0; i < COUNT_OF(actions); i++) {
        *action = (key_action)i;
        if (strcasecmp(word, actions[i]) == 0)
            return true;
        spelling_consider(&guess, actions[i]);
    }
    if (guess.nearest)
        return error_set(error, INGLE_ERROR_ARGUMENT, "unknown action '%s'; did you mean '%s'?",
                         word, guess.nearest);
    return error_set(error, INGLE_ERROR_ARGUMENT,
                     "give an action: create, list, show, set, rotate, revoke, usage or audit");
}

static bool read_order(const command_line *line, const keys_settings *settings, key_order *order,
                       ingle_error *error) {
    if (!read_action(line->word_count ? line->words[0] : "", &order->action, error))
        return false;
    key_action action = order->action;
    order->key = line->word_count > 1 ? line->words[1] : NULL;
    order->settings = settings->key;
    order->count = action == KEY_USAGE ? (settings->days ? settings->days : 30)
                                       : (settings->entries ? settings->entries : 100);
    if (!order->key && action <= KEY_SHOW)
        return error_set(error, INGLE_ERROR_ARGUMENT, "give a key's name: ingle keys %s NAME",
                         actions[action]);
    if (order->key && (action == KEY_LIST || action == KEY_AUDIT))
        return error_set(error, INGLE_ERROR_ARGUMENT, "unexpected argument '%s'", order->key);
    const char *stray = action > KEY_SET && json_object_object_length(settings->key) > 0
                            ? "a key's settings are for create and set"
                        : action != KEY_USAGE && settings->days    ? "--days is for usage"
                        : action != KEY_AUDIT && settings->entries ? "--limit is for audit"
                                                                   : NULL;
    return !stray || error_set(error, INGLE_ERROR_ARGUMENT, "%s, not %s", stray, actions[action]);
}

static void print_result(const key_order *order, json_object *result) {
    const char *name = json_get_string(result, "name"), *secret = json_get_string(result, "key");
    if (secret) {
        console_print(CONSOLE_OUT, "%s\n", secret);
        console_note(STYLE_PLAIN, "This is the key of %s, shown only this once. %s", name,
                     order->action == KEY_CREATE ? "`ingle serve --keys` accepts it."
                                                 : "The old one works no more.");
    } else if (order->action == KEY_REVOKE) {
        console_note(STYLE_PLAIN, "The key of %s is revoked.", name);
    } else if (order->action == KEY_USAGE) {
        key_tables_usage(result, order->key != NULL);
    } else if (order->action == KEY_AUDIT) {
        key_tables_audit(json_get(result, "data"));
    } else {
        key_tables_keys(order->action == KEY_LIST ? json_get(result, "data") : result);
    }
}

static int carry_out(key_order order, bool as_json) {
    const struct passwd *user = getpwuid(getuid());
    char actor[80];
    if (user)
        snprintf(actor, sizeof actor, "user:%s", user->pw_name);
    else
        snprintf(actor, sizeof actor, "user:%ld", (long)getuid());
    order.actor = actor;
    failure problem = {0};
    char *folder = key_db_folder(&problem.error);
    json_object *result = folder ? key_admin_run(folder, &order, &problem) : NULL;
    json_object *rows = json_get(result, "data");
    bool ok = result && (!as_json || console_print_json(rows ? rows : result, &problem.error));
    if (ok && !as_json)
        print_result(&order, result);
    json_object_put(result);
    free(folder);
    if (!ok)
        console_error("%s", problem.error.message);
    return ok ? EXIT_SUCCESS : problem.status == 400 ? EXIT_USAGE : EXIT_FAILURE;
}

int command_keys(int argc, char **argv) {
    keys_settings settings = {json_object_new_object()};
    command_line line = {
        .usage = "ACTION [NAME] [FLAGS]",
        .about = "Manages the API keys that `ingle serve --keys` accepts; a running server sees a "
                 "change at its next request. `create NAME` prints a new key, once. `set NAME` "
                 "changes its settings, `rotate NAME` gives it a new secret, and `revoke NAME` "
                 "ends it. `list` and `show NAME` give the settings, `usage [NAME]` the tokens "
                 "used, and `audit` who changed what. Keys are kept, hashed, in $INGLE_HOME "
                 "(default: ~/.local/share/ingle).",
        .groups = (flag_group[]){{"Flags", output_flags, &settings},
                                 {"For create and set", setting_flags, &settings},
                                 {"For usage", usage_flags, &settings},
                                 {"For audit", audit_flags, &settings},
                                 {0}},
        .max_words = 2,
    };
    key_order order = {0};
    ingle_error error;
    if (!settings.key && !error_memory(&error))
        return console_fail(&error);
    int code = !flags_parse(&line, argc, argv)                ? line.exit_code
               : read_order(&line, &settings, &order, &error) ? carry_out(order, settings.as_json)
                                                              : flags_refuse(&line, error.message);
    json_object_put(settings.key);
    return code;
}
