# shellcheck shell=bash
# Completes ingle's commands, flags and cached models, which it reads from the program itself.

_ingle() {
    local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]}
    local program=${COMP_WORDS[0]} command=${COMP_WORDS[1]} choices choice
    if ((COMP_CWORD == 1)); then
        choices=$("$program" --help | sed -n '/^Commands:/,/^$/s/^  \([a-z]*\) .*/\1/p')
    elif [[ $word == -* ]]; then
        choices=$("$program" "$command" --help 2>/dev/null |
            sed -n 's/^  [-a-zA-Z, ]\{4\}\(--[-a-z0-9]*\).*/\1/p')
    elif [[ $before =~ ^(-m|--model|--draft-model|--reference)$ ]] ||
        [[ $COMP_CWORD == 2 && $command != run && $command != link ]]; then
        choices=$("$program" list 2>/dev/null | sed -n '2,$s/ .*//p')
    fi
    COMPREPLY=()
    while read -r choice; do
        [[ $choice && $choice == "$word"* ]] && COMPREPLY+=("$choice")
    done <<<"$choices"
    return 0
}

complete -o default -F _ingle ingle
