# Completes ingle's commands, flags and cached models, which it reads from the program itself.

function __ingle_choices
    set -l words (commandline -opc)
    if test (count $words) = 1
        ingle --help | string replace -rf '^  (?!ingle )([a-z]+) +' '$1\t'
    else if string match -q -- '-*' (commandline -ct)
        ingle $words[2] --help 2>/dev/null | string replace -rf '^  [-a-zA-Z, ]{4}(--[-a-z0-9]+).*' '$1'
    else if contains -- $words[-1] -m --model --draft-model --reference
        or begin
            test (count $words) = 2; and not contains -- $words[2] run link
        end
        ingle list 2>/dev/null | tail -n +2 | string replace -r ' .*' ''
    end
end

complete -c ingle -a '(__ingle_choices)'
complete -c ingle -n __fish_use_subcommand -f
