#include <cudaTypedefs.h>

#include "kernels/cuda/driver.cuh"
#include "kernels/cuda/instructions.cuh"

static bool describe(CUtensorMap *map, const void *matrix, uint64_t rows, uint64_t row_bytes, uint64_t stride,
                     uint32_t tile_rows, uint32_t tile_row_bytes, bool swizzled, Error *error)
{
    static const PFN_cuTensorMapEncodeTiled_v12000 encode = driver_function("cuTensorMapEncodeTiled");
    if (!encode)
        return error_set(error, ERROR_SYSTEM, "The NVIDIA driver has no cuTensorMapEncodeTiled; it is too old.");

    const uint32_t element_bytes = swizzled ? 2 : 4;
    const uint64_t sizes[] = {row_bytes / element_bytes, rows};
    const uint32_t tile[] = {tile_row_bytes / element_bytes, tile_rows}, steps[] = {1, 1};
    /* Where every other row begins in the middle of 256 bytes, fetching those whole is a little slower. */
    const auto promotion =
        stride > 256 && stride % 256 == 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
    CUresult status = encode(map, swizzled ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32, 2,
                             const_cast<void *>(matrix), sizes, &stride, tile, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                             swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE, promotion,
                             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return status == CUDA_SUCCESS ||
           error_set(error, ERROR_SYSTEM,
                     "CUDA could not describe %lu rows of %lu bytes to the copy engine (error %d).", rows, row_bytes,
                     status);
}

bool describe_tiles(CUtensorMap *map, const void *matrix, uint64_t rows, uint64_t columns, uint32_t tile_rows,
                    Error *error)
{
    const uint64_t row_bytes = columns * sizeof(uint16_t);
    return describe_byte_tiles(map, matrix, rows, row_bytes, row_bytes, tile_rows, error);
}

bool describe_byte_tiles(CUtensorMap *map, const void *matrix, uint64_t rows, uint64_t row_bytes, uint64_t stride,
                         uint32_t tile_rows, Error *error)
{
    return describe(map, matrix, rows, row_bytes, stride, tile_rows, TILE_ROW_BYTES, true, error);
}

bool describe_plain_tiles(CUtensorMap *map, const void *matrix, uint64_t rows, uint64_t row_bytes, uint64_t stride,
                          uint32_t tile_rows, uint32_t tile_row_bytes, Error *error)
{
    return describe(map, matrix, rows, row_bytes, stride, tile_rows, tile_row_bytes, false, error);
}
