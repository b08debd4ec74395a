#!/usr/bin/env bash
# Completion for bash. The program supplies the words.

_sluice() {
    # bash splits --flag=value into three words, and the program takes --flag value as well.
    local word words=() typed=$2
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        [[ $word == = ]] || words+=("$word")
    done
    mapfile -t COMPREPLY < <("${1/#\~\//$HOME/}" "${words[@]}" "--list-completions=$typed" 2>/dev/null | cut -f1)
}

complete -o default -F _sluice sluice
