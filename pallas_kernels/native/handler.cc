// The library's entry points: one XLA handler for all operations, and the name of the vector path.
#include <new>

#include "call.h"
#include "xla/c_api.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {

XLA_FFI_Error* error(const XLA_FFI_CallFrame* frame, XLA_FFI_Error_Code code, const char* message) {
    XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, code};
    // cppcheck-suppress CastIntegerToAddressAtReturn ; it cannot read the macro that declares this member
    return frame->api->XLA_FFI_Error_Create(&args);
}

bool succeeded(const XLA_FFI_CallFrame* frame, XLA_FFI_Error* failure) {
    XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, failure};
    if (failure) frame->api->XLA_FFI_Error_Destroy(&args);
    return !failure;
}

bool schedule(void* context, void (*task)(void*)) {
    const auto* frame = static_cast<const XLA_FFI_CallFrame*>(context);
    XLA_FFI_ThreadPool_Schedule_Args args{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr, frame->ctx, task,
                                          nullptr};
    return succeeded(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&args));
}

Pool pool_of(XLA_FFI_CallFrame* frame) {
    int64_t threads = 1;
    XLA_FFI_ThreadPool_NumThreads_Args args{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr, frame->ctx,
                                            &threads};
    const bool has_pool = succeeded(frame, frame->api->XLA_FFI_ThreadPool_NumThreads(&args));
    return {has_pool ? threads : 1, schedule, frame};
}

std::vector<Array> arrays_of(void* const* buffers, int64_t count) {
    std::vector<Array> arrays(count);
    for (int64_t i = 0; i < count; ++i) {
        const auto* buffer = static_cast<const XLA_FFI_Buffer*>(buffers[i]);
        arrays[i] = {buffer->data, buffer->dims, buffer->rank, buffer->dtype == XLA_FFI_DataType_U16};
    }
    return arrays;
}

std::string_view text_of(const XLA_FFI_ByteSpan* span) { return {span->ptr, span->len}; }

// The one string attribute names the operation, and the others are float64 scalars.
bool run(XLA_FFI_CallFrame* frame) {
    Call call{arrays_of(frame->args.args, frame->args.size),
              arrays_of(frame->rets.rets, frame->rets.size),
              {},
              pool_of(frame)};
    std::string_view operation;
    const XLA_FFI_Attrs& attributes = frame->attrs;
    for (int64_t i = 0; i < attributes.size; ++i) {
        if (attributes.types[i] == XLA_FFI_AttrType_STRING) {
            operation = text_of(static_cast<const XLA_FFI_ByteSpan*>(attributes.attrs[i]));
        } else {
            const void* value = static_cast<const XLA_FFI_Scalar*>(attributes.attrs[i])->value;
            call.numbers.emplace_back(text_of(attributes.names[i]), *static_cast<const double*>(value));
        }
    }
    return vector_paths().front().run(operation, call);
}

}  // namespace

EXPORTED XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
    if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
        XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
        metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
        metadata->traits = 0;
        metadata->state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
        return nullptr;
    }
    try {
        return run(frame) ? nullptr : error(frame, XLA_FFI_Error_Code_UNIMPLEMENTED, "No such native operation.");
    } catch (const std::bad_alloc&) {
        return error(frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED, "Out of memory in a native operation.");
    }
}

EXPORTED const char* vector_path() { return vector_paths().front().name; }
