#include "tokenizer_proc/parsers/scanner.h"

#include "common/arithmetic.h"
#include "common/json.h"

int scanner_peek(Scanner *scanner)
{
    scanner->furthest = MAX(scanner->furthest, scanner->position);
    if (scanner->position < scanner->text.length)
        return (unsigned char)scanner->text.bytes[scanner->position];
    scanner->starved = true;
    return SCANNER_END;
}

Text scanner_since(const Scanner *scanner, size_t start)
{
    return text_slice(scanner->text, start, scanner->position);
}

static bool go_back(Scanner *scanner, size_t start)
{
    scanner->position = start;
    return false;
}

bool scanner_take(Scanner *scanner, const char *literal)
{
    for (size_t start = scanner->position; *literal; literal++, scanner->position++)
        if (scanner_peek(scanner) != (unsigned char)*literal)
            return go_back(scanner, start);
    return true;
}

bool scanner_take_one_of(Scanner *scanner, const char *bytes)
{
    int next = scanner_peek(scanner);
    bool present = next > 0 && strchr(bytes, next);
    scanner->position += present;
    return present;
}

bool scanner_take_run_of(Scanner *scanner, const char *bytes)
{
    size_t start = scanner->position;
    while (scanner_take_one_of(scanner, bytes))
        continue;
    return scanner->position > start;
}

void scanner_skip_space(Scanner *scanner)
{
    scanner_take_run_of(scanner, " \t\r\n");
}

bool scanner_take_token(Scanner *scanner, const char *literal)
{
    size_t start = scanner->position;
    scanner_skip_space(scanner);
    return scanner_take(scanner, literal) || go_back(scanner, start);
}

bool scanner_take_end(Scanner *scanner)
{
    size_t start = scanner->position;
    scanner_skip_space(scanner);
    return scanner_peek(scanner) == SCANNER_END || go_back(scanner, start);
}

bool scanner_take_through(Scanner *scanner, const char *closer, Text *before)
{
    size_t at = text_find(scanner->text, text_of(closer), scanner->position);
    if (at == TEXT_NOT_FOUND) {
        scanner->furthest = scanner->text.length;
        scanner->starved = true;
        return false;
    }
    *before = text_slice(scanner->text, scanner->position, at);
    scanner->position = at + strlen(closer);
    return true;
}

void scanner_seek(Scanner *scanner, const char *mark)
{
    for (; scanner->position < scanner->text.length; scanner->position++) {
        Scanner ahead = {.text = scanner->text, .position = scanner->position};
        if (scanner_take(&ahead, mark) || ahead.starved)
            return;
    }
}

static bool take_json_escape(Scanner *scanner)
{
    if (!scanner_take(scanner, "u"))
        return scanner_take_one_of(scanner, "\"\\/bfnrt");
    for (int i = 0; i < 4; i++)
        if (!scanner_take_one_of(scanner, "0123456789abcdefABCDEF"))
            return false;
    return true;
}

static bool take_json_string(Scanner *scanner)
{
    if (!scanner_take_token(scanner, "\""))
        return false;
    for (int next; (next = scanner_peek(scanner)) >= ' ';) {
        scanner->position++;
        if (next == '"')
            return true;
        if (next == '\\' && !take_json_escape(scanner))
            return false;
    }
    return false;
}

static bool take_json_number(Scanner *scanner)
{
    static const char digits[] = "0123456789";
    scanner_take(scanner, "-");
    if (!scanner_take(scanner, "0") && !scanner_take_run_of(scanner, digits))
        return false;
    if (scanner_take(scanner, ".") && !scanner_take_run_of(scanner, digits))
        return false;
    if (!scanner_take_one_of(scanner, "eE"))
        return true;
    scanner_take_one_of(scanner, "+-");
    return scanner_take_run_of(scanner, digits);
}

static bool take_json_value(Scanner *scanner, int depth)
{
    scanner_skip_space(scanner);
    int first = scanner_peek(scanner);
    if (first == '"')
        return take_json_string(scanner);
    if (!scanner_take_one_of(scanner, "[{"))
        return scanner_take(scanner, "true") || scanner_take(scanner, "false") || scanner_take(scanner, "null") ||
               take_json_number(scanner);
    const char *closer = first == '{' ? "}" : "]";
    if (scanner_take_token(scanner, closer))
        return true;
    do {
        if (first == '{' && !(take_json_string(scanner) && scanner_take_token(scanner, ":")))
            return false;
        if (depth == JSON_DEPTH_MAX || !take_json_value(scanner, depth + 1))
            return false;
    } while (scanner_take_token(scanner, ","));
    return scanner_take_token(scanner, closer);
}

bool scanner_take_json(Scanner *scanner, Text *value)
{
    size_t before_space = scanner->position;
    scanner_skip_space(scanner);
    size_t start = scanner->position;
    if (!take_json_value(scanner, 0))
        return go_back(scanner, before_space);
    *value = scanner_since(scanner, start);
    return true;
}
