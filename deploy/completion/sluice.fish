# Completion for fish. The program supplies the words.

function __sluice_offers
    set -l words (commandline --current-process --cut-at-cursor --tokenize)
    set -l typed (commandline --current-token --cut-at-cursor)
    set -l program (string replace --regex -- '^~/' $HOME/ $words[1])
    $program $words[2..] "--list-completions=$typed" 2>/dev/null | string match --entire --regex .
end

complete --command sluice --condition '__sluice_offers >/dev/null' --no-files --arguments '(__sluice_offers)'
