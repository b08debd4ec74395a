#include <cudaTypedefs.h>

#include "kernels/cuda/instructions.cuh"

/* Found through the runtime, so that the module links where there is no driver. */
static PFN_cuTensorMapEncodeTiled_v12000 find_encoder()
{
    void *encoder = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encoder, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &encoder, cudaEnableDefault);
#endif
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(encoder);
}

bool describe_tiles(CUtensorMap *map, const void *matrix, uint64_t rows, uint64_t columns, uint32_t tile_rows,
                    Error *error)
{
    static const PFN_cuTensorMapEncodeTiled_v12000 encode = find_encoder();
    if (!encode)
        return error_set(error, ERROR_SYSTEM, "The NVIDIA driver has no cuTensorMapEncodeTiled; it is too old.");

    const uint64_t sizes[] = {columns, rows}, row_bytes[] = {columns * sizeof(uint16_t)};
    const uint32_t tile[] = {TILE_COLUMNS, tile_rows}, steps[] = {1, 1};
    CUresult status = encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void *>(matrix), sizes, row_bytes, tile,
                             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return status == CUDA_SUCCESS ||
           error_set(error, ERROR_SYSTEM, "CUDA could not describe a %lu x %lu matrix to the copy engine (error %d).",
                     rows, columns, status);
}
