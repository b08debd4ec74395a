#include "tp_worker/step/slots.h"

#include "common/window_pages.h"

void slot_table_start(SlotTable *table)
{
    size_t width = (size_t)table->limits.pages_per_slot;
    table->slots = NEW_ARRAY(Slot, table->limits.slots);
    table->page_table = NEW_ARRAY(int32_t, table->limits.slots * width);
    for (int32_t i = 0; i < table->limits.slots; i++)
        table->slots[i] = (Slot){.index = i, .pages = table->page_table + i * width};
}

void slot_table_release(SlotTable *table)
{
    for (int32_t i = 0; table->slots && i < table->limits.slots; i++) {
        sampler_release(&table->slots[i].sampler);
        free(table->slots[i].unsent_window_pages.items);
    }
    free(table->slots);
    free(table->page_table);
}

static bool check_range(const char *what, int32_t value, int32_t lowest, int32_t highest, Error *error)
{
    return (value >= lowest && value <= highest) ||
           error_set(error, ERROR_SYSTEM, "The %s %d is not between %d and %d.", what, value, lowest, highest);
}

static Slot *admitted_slot(SlotTable *table, int32_t index, Error *error)
{
    if (index >= 0 && index < table->limits.slots && table->slots[index].is_admitted)
        return &table->slots[index];
    error_write(error, ERROR_SYSTEM, "Slot %d holds no request.", index);
    return NULL;
}

static bool admit(SlotTable *table, const Pb__Admission *admission, Error *error)
{
    if (!check_range("slot", admission->slot, 0, table->limits.slots - 1, error) ||
        !check_range("count of computed tokens", admission->computed_tokens, 0, table->context_tokens, error) ||
        !check_range("count of prompt tokens", admission->prompt_tokens, 0, table->context_tokens, error))
        return false;
    Slot *slot = &table->slots[admission->slot];
    memset(slot->pages, 0, slot->written_pages * sizeof *slot->pages);
    slot->written_pages = slot->checked_pages = slot->first_unsent = slot->end_unsent = 0;
    slot->window_end =
        window_first_page(table->limits.window_tokens, table->limits.page_tokens, admission->computed_tokens);
    slot->unsent_window_pages.count = 0;
    slot->is_admitted = true;
    slot->has_drawn = false;
    slot->length = admission->computed_tokens;
    sampler_release(&slot->sampler);
    slot->sampler = sampler_make(admission, &table->sampling);
    return true;
}

static bool write_page(SlotTable *table, PageWrite write, Error *error)
{
    Slot *slot = admitted_slot(table, write.slot, error);
    if (!slot || !check_range("page table index", write.index, 0, table->limits.pages_per_slot - 1, error) ||
        !check_range("page", write.page, 1, table->page_count - 1, error))
        return false;
    slot->pages[write.index] = write.page;
    slot->written_pages = MAX(slot->written_pages, write.index + 1);
    bool was_sent = slot->first_unsent == slot->end_unsent;
    slot->first_unsent = was_sent ? write.index : MIN(slot->first_unsent, write.index);
    slot->end_unsent = was_sent ? write.index + 1 : MAX(slot->end_unsent, write.index + 1);
    return true;
}

static bool write_window_page(SlotTable *table, PageWrite write, Error *error)
{
    Slot *slot = admitted_slot(table, write.slot, error);
    if (!slot ||
        !check_range("window page's index", write.index, slot->window_end,
                     MIN(slot->window_end, table->limits.pages_per_slot - 1), error) ||
        !check_range("window page", write.page, 1, table->window_page_count - 1, error))
        return false;
    slot->window_end++;
    write.slot += table->limits.slots;
    array_push(&slot->unsent_window_pages, write);
    return true;
}

static bool write_pages(SlotTable *table, const int32_t *triples, size_t count,
                        bool (*write)(SlotTable *, PageWrite, Error *), Error *error)
{
    if (count % 3 != 0)
        return error_set(error, ERROR_SYSTEM, "Its page writes are not triples.");
    for (size_t i = 0; i < count; i += 3)
        if (!write(table, (PageWrite){triples[i], triples[i + 1], triples[i + 2]}, error))
            return false;
    return true;
}

bool slot_table_update(SlotTable *table, const Pb__Step *step, Error *error)
{
    for (size_t i = 0; i < step->n_admissions; i++)
        if (!admit(table, step->admissions[i], error))
            return false;
    return write_pages(table, step->page_writes, step->n_page_writes, write_page, error) &&
           write_pages(table, step->window_page_writes, step->n_window_page_writes, write_window_page, error);
}

static bool extend(const SlotTable *table, Slot *slot, int32_t row_count, uint64_t step_number, Error *error)
{
    if (slot->planned_steps > step_number)
        return error_set(error, ERROR_SYSTEM, "It is named twice.");
    if (!check_range("count of rows", row_count, 1, table->context_tokens - slot->length, error))
        return false;
    slot->planned_steps = step_number + 1;
    slot->length += row_count;
    for (; slot->checked_pages * table->limits.page_tokens < slot->length; slot->checked_pages++)
        if (slot->pages[slot->checked_pages] == 0)
            return error_set(error, ERROR_SYSTEM, "It has %d tokens, but no page at index %d.", slot->length,
                             slot->checked_pages);
    if (table->limits.window_tokens && slot->window_end * table->limits.page_tokens < slot->length)
        return error_set(error, ERROR_SYSTEM, "It has %d tokens, but no window page at index %d.", slot->length,
                         slot->window_end);
    return true;
}

Slot *slot_table_extend(SlotTable *table, int32_t index, int32_t row_count, uint64_t step_number, Error *error)
{
    Slot *slot = admitted_slot(table, index, error);
    if (!slot || extend(table, slot, row_count, step_number, error))
        return slot;
    error_write_prefix(error, "slot %d", index);
    return NULL;
}

int32_t slot_take_page_writes(Slot *slot, PageWrite *writes, int32_t room)
{
    int32_t count = MIN(slot->end_unsent - slot->first_unsent, room);
    for (int32_t i = 0; i < count; i++, slot->first_unsent++)
        writes[i] = (PageWrite){slot->index, slot->first_unsent, slot->pages[slot->first_unsent]};
    while (count < room && slot->unsent_window_pages.count)
        writes[count++] = slot->unsent_window_pages.items[--slot->unsent_window_pages.count];
    return count;
}
