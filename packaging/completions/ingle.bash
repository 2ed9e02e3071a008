# shellcheck shell=bash
# Completes ingle's commands, flags and models, which the program itself gives.

_ingle() {
    # bash parts words at = and :, which flags and models' names have in them.
    local words=() word choice index joins='' rest=${COMP_LINE-}
    for ((index = 0; index <= COMP_CWORD; index++)); do
        word=${COMP_WORDS[index]-}
        if ((index > 1)) && [[ $rest != [[:space:]]* && ($joins || $word == [=:]) ]]; then
            words[${#words[@]} - 1]+=$word
        else
            words+=("$word")
        fi
        rest=${rest#*"$word"}
        [[ $word == [=:] ]] && joins=yes || joins=''
    done
    word=${words[${#words[@]} - 1]}
    local kept=${word%"${word##*[=:]}"}
    [[ ${COMP_WORDBREAKS-=:} == *:* ]] || kept=${word%"${word##*=}"}
    COMPREPLY=()
    # After < or > comes a file, which the default completes.
    [[ $word == *[\<\>] || ${COMP_WORDS[COMP_CWORD - 1]} == *[\<\>] ]] && return 0
    compopt +o default 2>/dev/null
    while IFS=$'\t' read -r choice _; do
        if [[ $choice == :files ]]; then
            compopt -o default 2>/dev/null
        else
            COMPREPLY+=("${choice#"$kept"}")
        fi
    done < <("${words[0]/#\~/$HOME}" __complete "${words[@]:1}" 2>/dev/null)
    return 0
}

complete -o default -F _ingle ingle
