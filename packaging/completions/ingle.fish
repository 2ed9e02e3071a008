# Completes ingle's commands, flags and models, which the program itself gives.

function __ingle_choices
    set -l words (commandline -opc)
    set -l typed (commandline -ct)
    set -l program (string replace -r '^~' $HOME -- $words[1])
    set -e words[1]
    for line in ($program __complete $words "$typed" 2>/dev/null)
        if test "$line" = :files
            complete -C "__ingle_no_command $typed"
        else
            printf '%s\n' $line
        end
    end
end

complete -c ingle -f -a '(__ingle_choices)'
