// Between the plain Python values that _native.pyi describes and the client's structs.
#pragma once

#include "client/python/interpreter.h"
#include "expertd/client.h"

namespace expertd::python {

// From a Request, whose buffers the call then points to.
ForwardCall ToCall(const nb::tuple& request);

// The arguments of the Python class of that name.
nb::dict ToFields(const ModelInfo& info);

}  // namespace expertd::python
