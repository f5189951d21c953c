"""Writers of test input."""

import openpyxl

from norglm.io.compression import zstd


def compress_long_window_zstd(data):
    """Compress `data` with a 2 GiB window, as in Reddit's dumps."""
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()


def write_workbook(path, rows, formats=(), merged=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell, code in dict(formats).items():
        workbook.active[cell].number_format = code
    for cell_range in merged:
        workbook.active.merge_cells(cell_range)
    workbook.save(path)
    return path
