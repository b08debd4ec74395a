#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/stat.h>

#include <cmocka.h>

#include "common/cgroup.h"
#include "common/file.h"
#include "common/memory.h"

static void write_file(const char *root, const char *name, const char *contents)
{
    char *path = string_format("%s/%s", root, name);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    Error error;
    assert_true(file_replace(path, text_of(contents), &error));
    free(path);
}

static int make_root(void **state)
{
    *state = mkdtemp(string_copy("/tmp/sluice-memory-XXXXXX"));
    write_file(*state, "proc/meminfo", "MemTotal:  1000 kB\nMemFree:  10 kB\nMemAvailable:  600 kB\n");
    return 0;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static int remove_root(void **state)
{
    int status = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return status;
}

static void expect_budget(const char *root, size_t free_bytes, size_t total_bytes)
{
    MemoryBudget budget = cgroup_memory_budget(root);
    assert_int_equal(budget.free_bytes, free_bytes);
    assert_int_equal(budget.total_bytes, total_bytes);
}

static void test_the_tightest_ancestor_limits_a_version_2_group(void **state)
{
    write_file(*state, "proc/self/cgroup", "0::/jobs/mine\n");
    write_file(*state, "sys/fs/cgroup/jobs/mine/memory.max", "max\n");
    write_file(*state, "sys/fs/cgroup/jobs/mine/memory.current", "1000\n");
    expect_budget(*state, 614400, 1024000);

    write_file(*state, "sys/fs/cgroup/jobs/memory.max", "50000\n");
    write_file(*state, "sys/fs/cgroup/jobs/memory.current", "30000\n");
    write_file(*state, "sys/fs/cgroup/jobs/memory.stat", "anon 5\ninactive_file 4000\nactive_file 300\n");
    expect_budget(*state, 24300, 50000);

    write_file(*state, "sys/fs/cgroup/jobs/memory.current", "60000\n");
    expect_budget(*state, 0, 50000);
}

static void test_a_container_sees_its_version_1_group_at_the_mount(void **state)
{
    write_file(*state, "proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/abc\n");
    write_file(*state, "sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n");
    write_file(*state, "sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
    write_file(*state, "sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
    expect_budget(*state, 5500, 8000);
}

static void test_the_tightest_ancestor_sets_a_version_2_quota(void **state)
{
    write_file(*state, "proc/self/cgroup", "0::/jobs/mine\n");
    write_file(*state, "sys/fs/cgroup/jobs/mine/cpu.max", "max 100000\n");
    assert_int_equal(cgroup_core_quota(*state), INT32_MAX);

    write_file(*state, "sys/fs/cgroup/jobs/cpu.max", "250000 100000\n");
    write_file(*state, "sys/fs/cgroup/cpu.max", "800000 100000\n");
    assert_int_equal(cgroup_core_quota(*state), 3);
}

static void test_a_version_1_quota_is_found_among_other_controllers(void **state)
{
    write_file(*state, "proc/self/cgroup", "6:cpuset:/other\n5:cpuacct,cpu:/docker/abc\n");
    write_file(*state, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    write_file(*state, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "50000\n");
    assert_int_equal(cgroup_core_quota(*state), INT32_MAX);

    write_file(*state, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
    assert_int_equal(cgroup_core_quota(*state), 4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(test_the_tightest_ancestor_limits_a_version_2_group, make_root, remove_root),
        cmocka_unit_test_setup_teardown(test_a_container_sees_its_version_1_group_at_the_mount, make_root, remove_root),
        cmocka_unit_test_setup_teardown(test_the_tightest_ancestor_sets_a_version_2_quota, make_root, remove_root),
        cmocka_unit_test_setup_teardown(test_a_version_1_quota_is_found_among_other_controllers, make_root,
                                        remove_root),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
