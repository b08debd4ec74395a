#compdef sluice
# Completion for zsh. The program supplies the words.

local -a offers
offers=(${(f)"$(${~words[1]} "${(@Q)words[2,CURRENT-1]}" "--list-completions=$PREFIX" 2>/dev/null)"})
if (( $#offers )); then
    offers=(${${offers/$'\t'/:}%:})
    _describe sluice offers
else
    compset -P '--*='
    _files
fi
