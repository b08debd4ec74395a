#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

extern "C" {
#include "common/log.h"
#include "tp_worker/grammar/xgrammar.h"
}

/* XGrammar is built to report through these two, so its messages carry no time or source path. */
namespace xgrammar
{
[[noreturn]] void LogFatalImpl(const std::string &, int, const std::string &message)
{
    /* A failed check quotes its C++ condition, as "Check failed: (...) is false: ", before the reason. */
    const std::string marker = ") is false: ";
    size_t at = message.rfind("Check failed: ", 0) == 0 ? message.find(marker) : std::string::npos;
    bool has_reason = at != std::string::npos && at + marker.size() < message.size();
    throw std::runtime_error(has_reason ? message.substr(at + marker.size()) : message);
}

void LogMessageImpl(const std::string &, int, int, const std::string &message)
{
    log_warning("XGrammar: %.500s", message.c_str());
}
} // namespace xgrammar

struct XCompiler {
    xgrammar::GrammarCompiler compiler;
};

struct XGrammar {
    xgrammar::CompiledGrammar compiled;
};

struct XMatcher {
    std::optional<xgrammar::GrammarMatcher> matcher; /* empty after a failure */
    int64_t mask_words;
};

namespace
{
/* For the rules that different grammars have in common, such as that for a JSON string. */
constexpr int64_t RULE_CACHE_BYTES = 128 << 20;

xgrammar::CompiledGrammar compile(xgrammar::GrammarCompiler &compiler, GrammarKind kind, const std::string &source,
                                  bool compact_json)
{
    switch (kind) {
    case GRAMMAR_JSON_SCHEMA:
        return compiler.CompileJSONSchema(source, !compact_json);
    case GRAMMAR_REGEX:
        return compiler.CompileRegex(source);
    case GRAMMAR_EBNF:
        return compiler.CompileGrammar(source);
    default:
        return compiler.CompileStructuralTag(source);
    }
}

template <typename Action>
bool attempt(XMatcher *matcher, Action action)
{
    try {
        return action();
    } catch (const std::exception &failure) {
        log_warning("XGrammar failed on a request: %.500s", failure.what());
        matcher->matcher.reset();
        return false;
    }
}
} // namespace

XCompiler *xcompiler_create(const Text *tokens, int32_t token_count, int32_t thread_count, Error *error)
{
    try {
        std::vector<std::string> vocabulary(token_count + 1);
        for (int32_t i = 0; i < token_count; i++)
            if (tokens[i].length > 0)
                vocabulary[i].assign(tokens[i].bytes, tokens[i].length);
        xgrammar::TokenizerInfo info(vocabulary, xgrammar::VocabType::RAW, token_count + 1,
                                     std::vector<int32_t>{token_count});
        return new XCompiler{xgrammar::GrammarCompiler(info, thread_count, true, RULE_CACHE_BYTES)};
    } catch (const std::exception &failure) {
        error_write(error, ERROR_SYSTEM, "XGrammar cannot use the vocabulary: %s", failure.what());
        return nullptr;
    }
}

void xcompiler_destroy(XCompiler *compiler)
{
    delete compiler;
}

XGrammar *xgrammar_compile(XCompiler *compiler, GrammarKind kind, Text source, bool compact_json, Error *error)
{
    try {
        return new XGrammar{compile(compiler->compiler, kind, std::string(source.bytes, source.length), compact_json)};
    } catch (const std::exception &failure) {
        std::string reason = failure.what();
        reason.erase(reason.find_last_not_of(". \n") + 1);
        error_write(error, ERROR_BAD_REQUEST, "%.800s.", reason.c_str());
        return nullptr;
    }
}

void xgrammar_destroy(XGrammar *grammar)
{
    delete grammar;
}

size_t xgrammar_bytes(const XGrammar *grammar)
{
    return grammar->compiled.MemorySizeBytes();
}

XMatcher *xmatcher_create(const XGrammar *grammar)
{
    auto *matcher =
        new XMatcher{std::nullopt, xgrammar::GetBitmaskSize(grammar->compiled.GetTokenizerInfo().GetVocabSize())};
    attempt(matcher, [&] {
        matcher->matcher.emplace(grammar->compiled);
        return true;
    });
    return matcher;
}

void xmatcher_destroy(XMatcher *matcher)
{
    delete matcher;
}

bool xmatcher_accept(XMatcher *matcher, int32_t token)
{
    return attempt(matcher, [&] { return matcher->matcher && matcher->matcher->AcceptToken(token); });
}

void xmatcher_take_back(XMatcher *matcher)
{
    attempt(matcher, [&] {
        if (matcher->matcher)
            matcher->matcher->Rollback(1);
        return true;
    });
}

bool xmatcher_is_complete(const XMatcher *matcher)
{
    return matcher->matcher && matcher->matcher->IsCompleted();
}

void xmatcher_fill_mask(XMatcher *matcher, uint32_t *mask)
{
    DLTensor tensor = {mask, {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &matcher->mask_words, nullptr, 0};
    attempt(matcher, [&] { return matcher->matcher && matcher->matcher->FillNextTokenBitmask(&tensor); });
    if (!matcher->matcher)
        std::fill_n(mask, matcher->mask_words, 0);
}
