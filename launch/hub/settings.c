#include "launch/hub/settings.h"

#include <ctype.h>
#include <pwd.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "common/file.h"

static const char *variable(const char *name, const char *fallback)
{
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

static bool is_switched_on(const char *name)
{
    const char *value = variable(name, "0");
    return !strcmp(value, "1") || !strcasecmp(value, "true") || !strcasecmp(value, "yes") || !strcasecmp(value, "on");
}

static const char *expand_home(const char *path, Arena *arena)
{
    if (strncmp(path, "~/", 2) != 0)
        return path;
    const char *home = variable("HOME", NULL);
    if (!home) {
        const struct passwd *user = getpwuid(getuid());
        home = user ? user->pw_dir : ".";
    }
    return arena_format(arena, "%s%s", home, path + 1);
}

static Text trim(Text text)
{
    while (text.length && isspace((unsigned char)text.bytes[0]))
        text = text_slice(text, 1, text.length);
    while (text.length && isspace((unsigned char)text.bytes[text.length - 1]))
        text.length--;
    return text;
}

/* From HF_TOKEN, or else the file that `hf auth login` writes. */
static bool read_token(HubSettings *settings, const char *home, Arena *arena, Error *error)
{
    TextBuffer contents = {0};
    const char *source = "HF_TOKEN";
    text_buffer_append_string(&contents, variable(source, ""));
    if (!contents.length) {
        source = expand_home(variable("HF_TOKEN_PATH", arena_format(arena, "%s/token", home)), arena);
        Error unreadable; /* as good as absent: most models need no token */
        file_read_text(source, &contents, &unreadable);
    }
    Text token = arena_text(arena, trim(text_buffer_view(&contents)));
    text_buffer_release(&contents);
    for (size_t i = 0; i < token.length; i++)
        if (!isgraph((unsigned char)token.bytes[i]))
            return error_set(error, ERROR_BAD_REQUEST, "%s holds a character that no access token has.", source);
    settings->token = token.length ? token.bytes : NULL;
    return true;
}

bool hub_settings_read(HubSettings *settings, const char *download_dir, Arena *arena, Error *error)
{
    const char *home =
        variable("HF_HOME", arena_format(arena, "%s/huggingface", variable("XDG_CACHE_HOME", "~/.cache")));
    const char *cache =
        variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", arena_format(arena, "%s/hub", home)));
    Text endpoint = text_of(variable("HF_ENDPOINT", "https://huggingface.co"));
    while (text_ends_with(endpoint, TEXT("/")))
        endpoint.length--;
    *settings = (HubSettings){
        .endpoint = arena_text(arena, endpoint).bytes,
        .cache = expand_home(download_dir && *download_dir ? download_dir : cache, arena),
        .is_offline = is_switched_on("HF_HUB_OFFLINE") || is_switched_on("TRANSFORMERS_OFFLINE"),
    };
    if (!text_starts_with(endpoint, TEXT("https://")) && !text_starts_with(endpoint, TEXT("http://")))
        return error_set(error, ERROR_BAD_REQUEST, "HF_ENDPOINT must start with https:// or http://, got \"%s\".",
                         settings->endpoint);
    return read_token(settings, home, arena, error);
}

bool hub_is_model_name(const char *name)
{
    for (const char *at = name; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr("-_./", *at))
            return false;
    /* The cache writes "--" for the slash. */
    return hub_is_safe_path(text_of(name)) && name[0] != '.' && strchr(name, '/') == strrchr(name, '/') &&
           !strstr(name, "--");
}

bool hub_is_safe_path(Text path)
{
    for (size_t start = 0, end = 0; end <= path.length; end++) {
        if (end < path.length && iscntrl((unsigned char)path.bytes[end]))
            return false;
        if (end < path.length && path.bytes[end] != '/')
            continue;
        Text part = text_slice(path, start, end);
        if (!part.length || text_is(part, ".") || text_is(part, ".."))
            return false;
        start = end + 1;
    }
    return true;
}

bool hub_is_hash(Text text, size_t digits)
{
    for (size_t i = 0; i < text.length; i++)
        if (!isxdigit((unsigned char)text.bytes[i]))
            return false;
    return text.length == digits;
}
