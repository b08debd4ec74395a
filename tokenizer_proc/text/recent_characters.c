#include "tokenizer_proc/text/recent_characters.h"

#include "common/memory.h"
#include "common/utf8.h"

/* Unicode's general categories. */
typedef enum {
    LU,
    LL,
    LM,
    LO,
    MN,
    MC,
    ND,
    NO,
    P,
    S,
} Category;

typedef struct {
    int32_t first;
    int32_t last;
    Category category;
} Range;

/* What Unicode 16 has in these categories and Unicode 14 does not, in order. */
static const Range ranges[] = {
    {0x897, 0x897, MN},     {0xcf3, 0xcf3, MC},     {0xece, 0xece, MN},     {0x1b4e, 0x1b4f, P},
    {0x1b7f, 0x1b7f, P},    {0x1c89, 0x1c89, LU},   {0x1c8a, 0x1c8a, LL},   {0x2427, 0x2429, S},
    {0x2ffc, 0x2fff, S},    {0x31e4, 0x31e5, S},    {0x31ef, 0x31ef, S},    {0xa7cb, 0xa7cc, LU},
    {0xa7cd, 0xa7cd, LL},   {0xa7da, 0xa7da, LU},   {0xa7db, 0xa7db, LL},   {0xa7dc, 0xa7dc, LU},
    {0x105c0, 0x105f3, LO}, {0x10d40, 0x10d49, ND}, {0x10d4a, 0x10d4d, LO}, {0x10d4e, 0x10d4e, LM},
    {0x10d4f, 0x10d4f, LO}, {0x10d50, 0x10d65, LU}, {0x10d69, 0x10d6d, MN}, {0x10d6e, 0x10d6e, P},
    {0x10d6f, 0x10d6f, LM}, {0x10d70, 0x10d85, LL}, {0x10d8e, 0x10d8f, S},  {0x10ec2, 0x10ec4, LO},
    {0x10efc, 0x10eff, MN}, {0x1123f, 0x11240, LO}, {0x11241, 0x11241, MN}, {0x11380, 0x11389, LO},
    {0x1138b, 0x1138b, LO}, {0x1138e, 0x1138e, LO}, {0x11390, 0x113b5, LO}, {0x113b7, 0x113b7, LO},
    {0x113b8, 0x113ba, MC}, {0x113bb, 0x113c0, MN}, {0x113c2, 0x113c2, MC}, {0x113c5, 0x113c5, MC},
    {0x113c7, 0x113ca, MC}, {0x113cc, 0x113cd, MC}, {0x113ce, 0x113ce, MN}, {0x113cf, 0x113cf, MC},
    {0x113d0, 0x113d0, MN}, {0x113d1, 0x113d1, LO}, {0x113d2, 0x113d2, MN}, {0x113d3, 0x113d3, LO},
    {0x113d4, 0x113d5, P},  {0x113d7, 0x113d8, P},  {0x113e1, 0x113e2, MN}, {0x116d0, 0x116e3, ND},
    {0x1171e, 0x1171e, MC}, {0x11b00, 0x11b09, P},  {0x11bc0, 0x11be0, LO}, {0x11be1, 0x11be1, P},
    {0x11bf0, 0x11bf9, ND}, {0x11f00, 0x11f01, MN}, {0x11f02, 0x11f02, LO}, {0x11f03, 0x11f03, MC},
    {0x11f04, 0x11f10, LO}, {0x11f12, 0x11f33, LO}, {0x11f34, 0x11f35, MC}, {0x11f36, 0x11f3a, MN},
    {0x11f3e, 0x11f3f, MC}, {0x11f40, 0x11f40, MN}, {0x11f41, 0x11f41, MC}, {0x11f42, 0x11f42, MN},
    {0x11f43, 0x11f4f, P},  {0x11f50, 0x11f59, ND}, {0x11f5a, 0x11f5a, MN}, {0x1342f, 0x1342f, LO},
    {0x13440, 0x13440, MN}, {0x13441, 0x13446, LO}, {0x13447, 0x13455, MN}, {0x13460, 0x143fa, LO},
    {0x16100, 0x1611d, LO}, {0x1611e, 0x16129, MN}, {0x1612a, 0x1612c, MC}, {0x1612d, 0x1612f, MN},
    {0x16130, 0x16139, ND}, {0x16d40, 0x16d42, LM}, {0x16d43, 0x16d6a, LO}, {0x16d6b, 0x16d6c, LM},
    {0x16d6d, 0x16d6f, P},  {0x16d70, 0x16d79, ND}, {0x18cff, 0x18cff, LO}, {0x1b132, 0x1b132, LO},
    {0x1b155, 0x1b155, LO}, {0x1cc00, 0x1ccef, S},  {0x1ccf0, 0x1ccf9, ND}, {0x1cd00, 0x1ceb3, S},
    {0x1d2c0, 0x1d2d3, NO}, {0x1df25, 0x1df2a, LL}, {0x1e030, 0x1e06d, LM}, {0x1e08f, 0x1e08f, MN},
    {0x1e4d0, 0x1e4ea, LO}, {0x1e4eb, 0x1e4eb, LM}, {0x1e4ec, 0x1e4ef, MN}, {0x1e4f0, 0x1e4f9, ND},
    {0x1e5d0, 0x1e5ed, LO}, {0x1e5ee, 0x1e5ef, MN}, {0x1e5f0, 0x1e5f0, LO}, {0x1e5f1, 0x1e5fa, ND},
    {0x1e5ff, 0x1e5ff, P},  {0x1f6dc, 0x1f6dc, S},  {0x1f774, 0x1f776, S},  {0x1f77b, 0x1f77f, S},
    {0x1f7d9, 0x1f7d9, S},  {0x1f8b2, 0x1f8bb, S},  {0x1f8c0, 0x1f8c1, S},  {0x1fa75, 0x1fa77, S},
    {0x1fa87, 0x1fa89, S},  {0x1fa8f, 0x1fa8f, S},  {0x1faad, 0x1faaf, S},  {0x1fabb, 0x1fabf, S},
    {0x1fac6, 0x1fac6, S},  {0x1face, 0x1facf, S},  {0x1fada, 0x1fadc, S},  {0x1fadf, 0x1fadf, S},
    {0x1fae8, 0x1fae9, S},  {0x1faf7, 0x1faf8, S},  {0x1fbcb, 0x1fbef, S},  {0x2b739, 0x2b739, LO},
    {0x2ebf0, 0x2ee5d, LO}, {0x31350, 0x323af, LO},
};

/* Old characters of each category, by their length in UTF-8. */
static const char *const three_bytes[] = {
    [LU] = "\u1e00", [LL] = "\u1e01", [MN] = "\u20d0", [MC] = "\u0903", [P] = "\u2020", [S] = "\u2600"};
static const char *const four_bytes[] = {
    [LU] = "\U00010400", [LL] = "\U00010428", [LM] = "\U00016b40", [LO] = "\U00010000", [MN] = "\U000101fd",
    [MC] = "\U00011000", [ND] = "\U000104a0", [NO] = "\U00010107", [P] = "\U00010100",  [S] = "\U0001f300"};

static int compare_to_range(const void *key, const void *item)
{
    int32_t character = *(const int32_t *)key;
    const Range *range = item;
    return (character > range->last) - (character < range->first);
}

Text recent_characters_disguise(Text text, TextBuffer *room)
{
    Text result = text;
    for (size_t at = 0; at < text.length; at++) {
        if ((uint8_t)text.bytes[at] < 0xe0) /* not the start of three or four bytes */
            continue;
        int32_t character;
        size_t length = utf8_decode(text.bytes + at, text.length - at, &character);
        const Range *range = bsearch(&character, ranges, COUNT_OF(ranges), sizeof *ranges, compare_to_range);
        if (!range)
            continue;
        if (result.bytes == text.bytes) {
            text_buffer_truncate(room, 0);
            text_buffer_append(room, text);
            result = text_buffer_view(room);
        }
        memcpy(room->bytes + at, (length == 3 ? three_bytes : four_bytes)[range->category], length);
    }
    return result;
}
