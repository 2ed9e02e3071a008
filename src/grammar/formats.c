/* Each expression keeps to the usual forms of its format, which every validator takes. */
#include "grammar/compiler.h"

#include "base/memory.h"

#include <string.h>

#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define LEAP_DAY "([1-9]\\d" FOURTH "|([2468][048]|[13579][26])00)-02-29"
#define OTHER_DAY \
    "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "([1-9]\\d{3}-" OTHER_DAY "|" LEAP_DAY ")"
#define MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" MINUTE ")"
#define COUNT "\\d{1,5}"
#define CLOCK_SPAN "T(" COUNT "H(" COUNT "M(" COUNT "S)?)?|" COUNT "M(" COUNT "S)?|" COUNT "S)"
#define DAY_SPAN "(" COUNT "Y(" COUNT "M(" COUNT "D)?)?|" COUNT "M(" COUNT "D)?|" COUNT "D)"
#define HEX "[0-9a-fA-F]"
#define UUID(version, variant) \
    HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define UUID_OF(version) \
    { " uuid" #version " ", WHOLE(UUID(#version, "[89abAB]")) }
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(most) "(" GROUP "(:" GROUP "){0," #most "})?"
#define CUT(left, right) "|" GROUPS(left) "::" GROUPS(right)
#define IPV6 GROUP "(:" GROUP "){7}" CUT(0, 5) CUT(1, 4) CUT(2, 3) CUT(3, 2) CUT(4, 1) CUT(5, 0)
#define HOST "([a-zA-Z0-9](-?[a-zA-Z0-9]){0,29}\\.){1,4}[a-zA-Z]{2,12}"
#define PORT "(:([1-9]\\d{0,3}|[1-5]\\d{4}|6[0-4]\\d{3}))?"
#define URI_BYTE "([\\w.~!$&'()*+,;=:@/?-]|%" HEX "{2})"
#define URI_END URI_BYTE "*(#" URI_BYTE "*)?"
#define AUTHORITY                        \
    "([a-eg-z][a-z0-9+]{1,19}|ftps?)://" \
    "([a-zA-Z]{1,30}|" HOST "|" IPV4 ")" PORT
#define URI AUTHORITY "([/?]" URI_END ")?|(file:///|(mailto|tel|urn|data):[\\w+])" URI_END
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
    {" email idn-email ", WHOLE("[\\w+'-](\\.?[\\w+'-]){0,31}@" HOST)},
    {" hostname idn-hostname ", WHOLE("[a-zA-Z]{1,30}|" HOST)},
    {" ipv4 ", WHOLE(IPV4)},
    {" ipv6 ", WHOLE(IPV6)},
    {" ipvanyaddress ", WHOLE(IPV4 "|" IPV6)},
    {" uri iri url ", WHOLE(URI)},
    {" uri-reference iri-reference ", WHOLE(URI "|/?[\\w.~-]+([/?]" URI_END ")?")},
    {" uuid ", WHOLE(UUID(HEX, HEX))},
    UUID_OF(1),
    UUID_OF(3),
    UUID_OF(4),
    UUID_OF(5),
    UUID_OF(6),
    UUID_OF(7),
    UUID_OF(8),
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
