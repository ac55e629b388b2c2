// The table of operations. This file is compiled once for each vector path, with RUN as the name of its function.
#include "attention.h"
#include "pages.h"
#include "product.h"
#include "top_k.h"

bool RUN(std::string_view operation, const Call& call) {
    if (operation == "product") {
        call.arguments[1].is_half ? product<BFloat16>(call) : product<float>(call);
    } else if (operation == "grouped_product") {
        call.arguments[1].is_half ? grouped_product<BFloat16>(call) : grouped_product<float>(call);
    } else if (operation == "tree_attention") {
        TreeAttention(call).run();
    } else if (operation == "write_slots") {
        write_slots(call);
    } else if (operation == "gather_path") {
        gather_path(call);
    } else if (operation == "top_k") {
        top_k(call);
    } else {
        return false;
    }
    return true;
}
