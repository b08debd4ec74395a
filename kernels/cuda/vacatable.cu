#include "kernels/cuda/vacatable.cuh"

#include <cudaTypedefs.h>

#include "kernels/cuda/driver.cuh"

struct Driver {
    PFN_cuGetErrorString_v6000 describe = driver_function("cuGetErrorString");
    PFN_cuMemGetAllocationGranularity_v10020 granularity = driver_function("cuMemGetAllocationGranularity");
    PFN_cuMemAddressReserve_v10020 reserve = driver_function("cuMemAddressReserve");
    PFN_cuMemAddressFree_v10020 free_addresses = driver_function("cuMemAddressFree");
    PFN_cuMemCreate_v10020 create = driver_function("cuMemCreate");
    PFN_cuMemRelease_v10020 release = driver_function("cuMemRelease");
    PFN_cuMemMap_v10020 map = driver_function("cuMemMap");
    PFN_cuMemUnmap_v10020 unmap = driver_function("cuMemUnmap");
    PFN_cuMemSetAccess_v10020 set_access = driver_function("cuMemSetAccess");

    bool is_complete() const
    {
        return describe && granularity && reserve && free_addresses && create && release && map && unmap && set_access;
    }
};

static const Driver &driver()
{
    static const Driver functions;
    return functions;
}

static bool driver_check(CUresult status, const char *action, size_t bytes, Error *error)
{
    if (status == CUDA_SUCCESS)
        return true;
    const char *cause = nullptr;
    driver().describe(status, &cause);
    return error_set(error, ERROR_SYSTEM, "CUDA could not %s %.1f MiB of GPU memory: %s.", action, bytes / 0x1p20,
                     cause ? cause : "unknown error");
}

static CUmemAllocationProp properties_for(int device_index)
{
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = device_index;
    return properties;
}

static CUdeviceptr address_of(const VacatableBlock &block)
{
    return reinterpret_cast<CUdeviceptr>(block.start);
}

bool vacatable_reserve(VacatableBlock &block, int device_index, size_t bytes, Error *error)
{
    if (!driver().is_complete())
        return error_set(error, ERROR_UNSUPPORTED,
                         "The NVIDIA driver cannot map memory, as --enable-memory-saver needs.");
    const CUmemAllocationProp properties = properties_for(device_index);
    size_t granule;
    if (!driver_check(driver().granularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED), "plan", bytes,
                      error))
        return false;
    CUdeviceptr start = 0;
    bytes = ROUND_UP(MAX(bytes, granule), granule);
    CUresult status = driver().reserve(&start, bytes, granule, 0, 0);
    block = {reinterpret_cast<void *>(start), bytes, device_index, false};
    return driver_check(status, "reserve addresses for", bytes, error);
}

bool vacatable_map(VacatableBlock &block, Error *error)
{
    const CUmemAllocationProp properties = properties_for(block.device_index);
    CUmemGenericAllocationHandle memory;
    if (!driver_check(driver().create(&memory, block.bytes, &properties, 0), "allocate", block.bytes, error))
        return false;
    CUresult status = driver().map(address_of(block), block.bytes, 0, memory, 0);
    driver().release(memory); /* the mapping now holds it alone, so unmapping frees it */
    if (!driver_check(status, "map", block.bytes, error))
        return false;
    const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    block.is_mapped =
        driver_check(driver().set_access(address_of(block), block.bytes, &access, 1), "open", block.bytes, error);
    if (!block.is_mapped)
        driver().unmap(address_of(block), block.bytes);
    return block.is_mapped;
}

bool vacatable_unmap(VacatableBlock &block, Error *error)
{
    block.is_mapped = false;
    return cuda_check(cudaDeviceSynchronize(), "finish its work", error) &&
           driver_check(driver().unmap(address_of(block), block.bytes), "unmap", block.bytes, error);
}

void vacatable_free(VacatableBlock &block)
{
    Error ignored;
    if (block.is_mapped)
        vacatable_unmap(block, &ignored);
    driver().free_addresses(address_of(block), block.bytes);
}
