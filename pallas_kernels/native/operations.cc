// The table of operations. This file is compiled once for each vector path, with RUN as the name of its function.
#include "attention.h"
#include "pages.h"
#include "product.h"
#include "span_attention.h"
#include "tokenwise.h"
#include "top_k.h"

namespace {

struct Operation {
    std::string_view name;
    void (*run)(const Call&);
};

template <void (*on_half)(const Call&), void (*on_wide)(const Call&)>
void by_weights(const Call& call) {
    (call.arguments[1].is_half ? on_half : on_wide)(call);
}

constexpr Operation kOperations[] = {
    {"product", by_weights<product<BFloat16>, product<float>>},
    {"grouped_product", by_weights<grouped_product<BFloat16>, grouped_product<float>>},
    {"tree_attention", [](const Call& call) { TreeAttention(call).run(); }},
    {"span_attention", [](const Call& call) { SpanAttention(call).forward(); }},
    {"span_attention_backward", [](const Call& call) { SpanAttention(call).backward(); }},
    {"write_slots", write_slots},
    {"gather_path", gather_path},
    {"top_k", top_k},
    {"argmax", argmax},
    {"rms_norm", rms_norm},
    {"rotate_halves", rotate_halves},
    {"swiglu", swiglu},
};

}  // namespace

bool RUN(std::string_view name, const Call& call) {
    for (const Operation& operation : kOperations) {
        if (operation.name != name) continue;
        operation.run(call);
        return true;
    }
    return false;
}
