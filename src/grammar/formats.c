/* The first expression of a format keeps to its usual forms, which every validator takes. The
 * second is for texts that a schema lists, and takes the rare forms too. */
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
    { " uuid" #version " ", WHOLE(UUID(#version, "[89abAB]")), WHOLE(UUID(#version, "[89abAB]")) }
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(most) "(" GROUP "(:" GROUP "){0," #most "})?"
#define CUT(left, right) "|" GROUPS(left) "::" GROUPS(right)
#define IPV6 GROUP "(:" GROUP "){7}" CUT(0, 5) CUT(1, 4) CUT(2, 3) CUT(3, 2) CUT(4, 1) CUT(5, 0)
#define ANY_IPV6 IPV6 "|(" GROUP ":){7}:|:(:" GROUP "){7}|(" HEX "{0,4}:){2,7}" IPV4
#define HOST "([a-zA-Z0-9](-?[a-zA-Z0-9]){0,29}\\.){1,4}[a-zA-Z]{2,12}"
#define PORT "(:([1-9]\\d{0,3}|[1-5]\\d{4}|6[0-4]\\d{3}))?"
#define URI_BYTE "([\\w.~!$&'()*+,;=:@/?-]|%" HEX "{2})"
#define URI_END URI_BYTE "*(#" URI_BYTE "*)?"
#define AUTHORITY                        \
    "([a-eg-z][a-z0-9+]{1,19}|ftps?)://" \
    "([a-zA-Z]{1,30}|" HOST "|" IPV4 ")" PORT
#define URI AUTHORITY "([/?]" URI_END ")?|(file:///|(mailto|tel|urn|data):[\\w+])" URI_END
#define BASE64(letters) "([" letters "]{4})*([" letters "]{2}==|[" letters "]{3}=)?"
#define ANY_DATE "(\\d{4}-" OTHER_DAY "|(\\d\\d" FOURTH "|([02468][048]|[13579][26])00)-02-29)"
#define ANY_TIME MINUTE ":([0-5]\\d|60)(\\.\\d+)?([zZ]|[+-]" MINUTE ")"
#define ANY_REFERENCE "[^\\x00- \"<>\\\\^`{|}]*"
#define POINTER "(/([^~/]|~[01])*)*"
#define CLASS_MEMBER "(a-[f-z]|A-[F-Z]|[01]-[1-9]|[\\w .,:@/+]|\\\\[dws.-])"
#define ATOM "([\\w .,:;@/=#'!%<>-]|\\\\[dDwWsS.+*?()/\\[\\]\\\\$^|]|\\[\\^?" CLASS_MEMBER "+-?\\])"
#define TIMES "([*+?]\\??|\\{\\d{1,3},?\\}|\\{[01],[1-9]\\d{0,2}\\})?"
#define PIECES "(" ATOM TIMES "|[|^$])*"
#define WHOLE(pattern) "^(" pattern ")$"

static const struct {
    const char *names; /* each between spaces */
    const char *usual, *any;
} formats[] = {
    {" date ", WHOLE(DATE), WHOLE(ANY_DATE)},
    {" time ", WHOLE(TIME), WHOLE(ANY_TIME)},
    {" date-time ", WHOLE(DATE "T" TIME), WHOLE(ANY_DATE "[tT]" ANY_TIME)},
    {" duration ", WHOLE("P(" COUNT "W|" DAY_SPAN "(" CLOCK_SPAN ")?|" CLOCK_SPAN ")"),
     WHOLE("-?P(T?[\\d.,]+[YMWDHS])+")},
    {" email idn-email ", WHOLE("[\\w+'-](\\.?[\\w+'-]){0,31}@" HOST), ".@."},
    {" hostname idn-hostname host-name ", WHOLE("[a-zA-Z]{1,30}|" HOST),
     WHOLE("[^\\x00-/:-@][^\\x00-,/:-@]*")},
    {" ipv4 ip-address ", WHOLE(IPV4), WHOLE(IPV4)},
    {" ipv6 ", WHOLE(IPV6), WHOLE(ANY_IPV6)},
    {" ipvanyaddress ", WHOLE(IPV4 "|" IPV6), WHOLE(IPV4 "|" ANY_IPV6)},
    {" uri iri url ", WHOLE(URI), WHOLE("[a-zA-Z][a-zA-Z0-9+.-]*:" ANY_REFERENCE)},
    {" uri-reference iri-reference ", WHOLE(URI "|/?[\\w.~-]+([/?]" URI_END ")?"),
     WHOLE(ANY_REFERENCE)},
    {" uri-template ",
     WHOLE("([\\w.~!$&()*+,;=:@/?#-]|%" HEX "{2}|\\{[+#./;?&]?\\w+(,\\w+)*\\})*")},
    {" uuid ", WHOLE(UUID(HEX, HEX)), WHOLE(UUID(HEX, HEX))},
    UUID_OF(1),
    UUID_OF(3),
    UUID_OF(4),
    UUID_OF(5),
    UUID_OF(6),
    UUID_OF(7),
    UUID_OF(8),
    {" json-pointer ", WHOLE(POINTER), WHOLE(POINTER)},
    {" relative-json-pointer ", WHOLE("(0|[1-9]{1,3})(#|" POINTER ")"),
     WHOLE("\\d+([+-]\\d+)?(#|" POINTER ")")},
    {" regex ", WHOLE(PIECES "(\\((\\?:)?" PIECES "\\)" TIMES PIECES ")*")},
    {" byte base64 ", WHOLE(BASE64("A-Za-z0-9+/"))},
    {" base64url ", WHOLE(BASE64("\\w-"))},
};

const char *schema_format_pattern(const char *name, int draft, bool is_wide) {
    if (draft == 3 && strcmp(name, "time") == 0)
        return WHOLE(MINUTE ":[0-5]\\d");
    size_t size = strlen(name);
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        for (const char *at = formats[i].names + 1; *at; at = strchr(at, ' ') + 1)
            if (strcspn(at, " ") == size && memcmp(at, name, size) == 0)
                return is_wide ? formats[i].any : formats[i].usual;
    return NULL;
}
