#include "tp_worker/step/prefix_groups.h"

#include "common/arithmetic.h"

/* The sequences that have the same page at the depth of the shortest prefix worth sharing. */
typedef struct {
    int32_t page; /* 0 in an unused entry */
    int32_t sequence_count;
    const int32_t *first_pages; /* the first member's */
    int32_t shared_pages;
    bool is_chosen;
    int32_t next_place; /* for its next member, once chosen */
} Cluster;

/* An open-addressed table with a power of two of entries, never more than half full. */
typedef struct {
    Cluster *entries;
    uint32_t mask;
} Clusters;

static Cluster *cluster_of(const Clusters *clusters, int32_t page)
{
    uint32_t index = (uint32_t)sampling_mix((uint64_t)page) & clusters->mask;
    while (clusters->entries[index].page != page && clusters->entries[index].page != 0)
        index = (index + 1) & clusters->mask;
    return &clusters->entries[index];
}

static int32_t common_length(const int32_t *a, const int32_t *b, int32_t most)
{
    if (memcmp(a, b, most * sizeof *a) == 0)
        return most;
    int32_t length = 0;
    while (a[length] == b[length])
        length++;
    return length;
}

static Cluster *join(const Clusters *clusters, const int32_t *pages, int32_t full_pages, int32_t least_pages)
{
    Cluster *cluster = cluster_of(clusters, pages[least_pages - 1]);
    if (cluster->sequence_count++ == 0)
        *cluster = (Cluster){pages[least_pages - 1], 1, pages, .shared_pages = full_pages};
    else
        cluster->shared_pages = common_length(cluster->first_pages, pages, MIN(cluster->shared_pages, full_pages));
    return cluster;
}

static int32_t saved_pages(const Cluster *cluster)
{
    return (cluster->sequence_count - 1) * cluster->shared_pages;
}

static int compare_most_saving_first(const void *left, const void *right)
{
    const Cluster *a = *(Cluster *const *)left, *b = *(Cluster *const *)right;
    if (saved_pages(a) != saved_pages(b))
        return saved_pages(a) > saved_pages(b) ? -1 : 1;
    return (a->page > b->page) - (a->page < b->page);
}

static int32_t choose(const Clusters *clusters, int32_t least_pages, PrefixGroup *groups, Arena *scratch)
{
    Cluster **worthy = ARENA_ARRAY(scratch, Cluster *, clusters->mask / PREFIX_GROUP_SEQUENCES_MIN);
    int32_t count = 0;
    for (Cluster *cluster = clusters->entries; cluster <= clusters->entries + clusters->mask; cluster++)
        if (cluster->sequence_count >= PREFIX_GROUP_SEQUENCES_MIN && cluster->shared_pages >= least_pages)
            worthy[count++] = cluster;
    qsort(worthy, (size_t)count, sizeof *worthy, compare_most_saving_first);

    count = MIN(count, PREFIX_GROUPS_MAX);
    for (int32_t i = 0, place = 0; i < count; place += worthy[i++]->sequence_count) {
        groups[i] = (PrefixGroup){place, worthy[i]->sequence_count, worthy[i]->shared_pages};
        worthy[i]->is_chosen = true;
        worthy[i]->next_place = place;
    }
    return count;
}

int32_t prefix_groups_find(PlannedSequence **sequences, int32_t count, int32_t page_tokens, PrefixGroup *groups,
                           Arena *scratch)
{
    if (count < PREFIX_GROUP_SEQUENCES_MIN)
        return 0;
    uint32_t size = 1;
    while (size < 2 * (uint32_t)count)
        size *= 2;
    Clusters clusters = {ARENA_ARRAY(scratch, Cluster, size), size - 1};
    Cluster **memberships = ARENA_ARRAY(scratch, Cluster *, count);
    int32_t least_pages = DIVIDE_UP(PREFIX_GROUP_TOKENS_MIN, page_tokens);
    for (int32_t i = 0; i < count; i++) {
        int32_t full_pages = sequences[i]->first_position / page_tokens;
        if (full_pages >= least_pages)
            memberships[i] = join(&clusters, sequences[i]->slot->pages, full_pages, least_pages);
    }
    int32_t group_count = choose(&clusters, least_pages, groups, scratch);
    if (group_count == 0)
        return 0;

    PlannedSequence **unordered = arena_copy(scratch, sequences, count * sizeof *sequences);
    int32_t next_loner = groups[group_count - 1].first_sequence + groups[group_count - 1].sequence_count;
    for (int32_t i = 0; i < count; i++) {
        Cluster *cluster = memberships[i];
        sequences[cluster && cluster->is_chosen ? cluster->next_place++ : next_loner++] = unordered[i];
    }
    return group_count;
}
