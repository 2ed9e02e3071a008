/* Each expression keeps to the usual forms of its format, which every validator takes. */
#include "grammar/compiler.h"

#include "base/memory.h"

#include <string.h>

#define LEAP_YEAR "([12]\\d(0[48]|[2468][048]|[13579][26])|(12|16|20|24|28)00)"
#define DATE                                                                                       \
    "([12]\\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-" \
    "31)|" LEAP_YEAR "-02-29)"
#define MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME MINUTE ":[0-5]\\d(\\.\\d{1,6})?(Z|[+-]" MINUTE ")"
#define COUNT "\\d{1,4}"
#define CLOCK_SPAN "T(" COUNT "H(" COUNT "M(" COUNT "S)?)?|" COUNT "M(" COUNT "S)?|" COUNT "S)"
#define DAY_SPAN "(" COUNT "Y(" COUNT "M(" COUNT "D)?)?|" COUNT "M(" COUNT "D)?|" COUNT "D)"
#define HEX "[0-9a-fA-F]"
#define UUID(version) HEX "{8}-" HEX "{4}-" version HEX "{3}-[89abAB]" HEX "{3}-" HEX "{12}"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define GROUP HEX "{1,4}"
#define GROUPS(most) "(" GROUP "(:" GROUP "){0," #most "})?"
#define WORD "[a-zA-Z0-9]{1,24}"
#define HOST "(" WORD "(-" WORD "){0,1}\\.){1,4}[a-zA-Z]{2,12}"
#define URI_BYTE "([\\w.~!$&'()*+,;=:@/?-]|%" HEX "{2})"
#define URI_END "(#" URI_BYTE "*)?"
#define URI \
    "[a-z][a-z0-9]{1,15}://(localhost|" HOST ")(:[1-9]\\d{0,3})?([/?]" URI_BYTE "*)?" URI_END
#define BASE64(letters) "([" letters "]{4})*([" letters "]{2}==|[" letters "]{3}=)?"
#define WHOLE(pattern) "^(" pattern ")$"

static const struct {
    const char *names; /* each between spaces */
    const char *pattern;
} formats[] = {
    {" date ", WHOLE(DATE)},
    {" time ", WHOLE(TIME)},
    {" date-time ", WHOLE(DATE "T" TIME)},
    {" duration ", WHOLE("P(" COUNT "W|" DAY_SPAN "(" CLOCK_SPAN ")?|" CLOCK_SPAN ")")},
    {" email idn-email ", WHOLE("[\\w+-]{1,20}(\\.[\\w+-]{1,20}){0,2}@" HOST)},
    {" hostname idn-hostname ", WHOLE("localhost|" HOST)},
    {" ipv4 ", WHOLE(OCTET "(\\." OCTET "){3}")},
    {" ipv6 ",
     WHOLE(GROUP "(:" GROUP "){7}|" GROUPS(3) "::" GROUPS(2) "|" GROUPS(1) "::" GROUPS(4))},
    {" uri iri url ", WHOLE(URI)},
    {" uri-reference iri-reference ", WHOLE(URI "|/?[\\w.~-]+([/?]" URI_BYTE "*)?" URI_END)},
    {" uuid ", WHOLE(UUID("[1-8]"))},
    {" uuid1 ", WHOLE(UUID("1"))},
    {" uuid3 ", WHOLE(UUID("3"))},
    {" uuid4 ", WHOLE(UUID("4"))},
    {" uuid5 ", WHOLE(UUID("5"))},
    {" uuid7 ", WHOLE(UUID("7"))},
    {" json-pointer ", WHOLE("(/([^~/]|~[01])*)*")},
    {" byte base64 ", WHOLE(BASE64("A-Za-z0-9+/"))},
    {" base64url ", WHOLE(BASE64("\\w-"))},
    {" binary password path file-path directory-path ", ""},
};

const char *schema_format_pattern(const char *name) {
    size_t size = strlen(name);
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        for (const char *at = formats[i].names + 1; *at; at = strchr(at, ' ') + 1)
            if (strcspn(at, " ") == size && memcmp(at, name, size) == 0)
                return formats[i].pattern;
    return NULL;
}
