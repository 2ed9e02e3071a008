#include "chat/head.h"

#include "base/buffer.h"
#include "chat/pattern.h"

#include <string.h>

static match_result take_form(const call_form *forms, head_place place, bool is_led, matcher *in,
                              call_head *head) {
    for (const call_form *form = forms; form && form->head; form++) {
        bool is_marked = is_led || !form->is_bare;
        if ((form->place == CALL_FIRST && !place.at_edge && !is_led) ||
            (form->place == CALL_NEXT && !place.after_call) ||
            ((place.in_reasoning || place.is_prose) && !is_marked))
            continue;
        match_result found = match_take(in, form->head);
        *head = (call_head){form, in->kept, in->kept_size, is_marked};
        if (found != MATCH_NO)
            return found;
    }
    return MATCH_NO;
}

static match_result take_exact(const call_syntax *calls, head_place place, matcher *in,
                               call_head *head) {
    place.is_prose = false;
    match_result led = match_take_any(in, calls->leads);
    match_result found = led == MATCH_MORE ? led : take_form(calls->forms, place, led, in, head);
    if (found == MATCH_YES) /* a grammar knows where such a name ends by these two bytes alone */
        head->is_guarded =
            !strstr(head->form->head, "$*") || strchr(" <", head->name[head->name_size]);
    return found;
}

static matcher name_of(const call_syntax *calls, const matcher *in, const call_head *head) {
    matcher name = {head->name, head->name_size, .is_end = true, .names = in->names};
    match_take(&name, calls->name_prefix);
    return name;
}

static bool names_a_tool(const call_syntax *calls, const matcher *in, const call_head *head) {
    matcher name = name_of(calls, in, head);
    return match_take(&name, KNOWN) == MATCH_YES && name.at == name.size;
}

/* An exact head that names no tool may have taken a piece of a garbled one for the name. */
static match_result take_either(const call_syntax *calls, head_place place, matcher *in,
                                call_head *head) {
    matcher exact = *in;
    match_result found = take_exact(calls, place, &exact, head);
    if (found == MATCH_NO
            ? !place.is_exact
            : found == MATCH_YES && !place.is_exact && head->form->body != BODY_ENVELOPE &&
                  !names_a_tool(calls, in, head)) {
        call_head other;
        match_result garbled = take_form(calls->garbled->forms, place, false, in, &other);
        if (garbled == MATCH_YES)
            *head = other;
        if (garbled != MATCH_NO)
            return garbled;
    }
    *in = exact;
    return found;
}

match_result head_take(const call_syntax *calls, head_place place, matcher *in, call_head *head) {
    matcher ahead = *in;
    match_result found = take_either(calls, place, &ahead, head);
    bool is_wrapped = false;
    if (found == MATCH_NO && !place.is_exact && !place.is_prose && !place.in_reasoning) {
        ahead = *in;
        found = place.at_edge
                    ? match_take(&ahead, SOME(ONE(WRAPPER_OPEN OR "[@ " ONE("<|" OR "[T")) " "))
                    : MATCH_NO;
        is_wrapped = found == MATCH_YES;
        if (found == MATCH_NO)
            found = match_take(&ahead, calls->garbled->closers);
        if (found == MATCH_YES && (found = match_take(&ahead, " ")) == MATCH_YES)
            found = take_either(calls, place, &ahead, head);
    }
    if (found != MATCH_YES)
        return found;
    head->at_edge = place.at_edge;
    head->is_wrapped = is_wrapped;
    head->is_tentative = head->form->is_tentative || (is_wrapped && !head->is_marked);
    *in = ahead;
    return MATCH_YES;
}

bool head_is_exact(const call_syntax *calls, const matcher *in, size_t start,
                   const call_head *head) {
    for (; start < in->at; start++) {
        matcher part = {in->text, in->at, start, true};
        call_head exact;
        if (take_exact(calls, (head_place){true}, &part, &exact) != MATCH_YES || part.at < in->at)
            continue;
        matcher name = name_of(calls, in, &exact);
        if (name.text + name.at == head->name && name.size - name.at == head->name_size)
            return exact.is_guarded;
    }
    return false;
}
