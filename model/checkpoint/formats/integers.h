// INT4 and INT8, as compressed-tensors, GPTQ, AWQ and AutoRound store them.
#pragma once

#include "model/checkpoint/formats/stored_format.h"

namespace expertd::integers {

// compressed-tensors' "int-quantized": a signed byte for each weight.
StoredFormat BytesRow();

// Its "pack-quantized": each row's weights in 32-bit words.
StoredFormat PackedRow();

// The others' `qweight`, which is [inputs, outputs], with either side packed into words.
StoredFormat QweightRow();

}  // namespace expertd::integers
