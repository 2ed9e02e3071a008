#include "server/early.h"

#include "server/messages.h"
#include "server/ollama.h"
#include "server/openai.h"
#include "server/responses.h"
#include "server/writer.h"

bool early_may_stream(const protocol *spoken) {
    return spoken->take && spoken->purpose == INGLE_PURPOSE_GENERATE && !spoken->peek;
}

/* OpenAI's SDK takes no event of a response before response.created. */
void early_write_keep_alive(buffer *out, const protocol *spoken) {
    buffer_add_string(out, spoken == &messages_protocol
                               ? "event: ping\ndata: {\"type\":\"ping\"}\n\n"
                               : ": keep-alive\n\n");
}

/* The specification has the fields at the top, and the SDK raises only for those in "error". */
static void write_response_error(buffer *out, const failure *problem) {
    buffer_add_string(out, "{\"type\":\"error\",\"sequence_number\":0,\"param\":null,\"code\":");
    write_string(out, problem->code);
    buffer_add_string(out, ",\"message\":");
    write_string(out, problem->error.message);
    size_t brace = out->size;
    openai_write_error(out, problem, false);
    if (!out->failed)
        out->data[brace] = ',';
}

void early_write_error(buffer *out, const protocol *spoken, const failure *problem, uint64_t id) {
    if (spoken->streams_lines) {
        ollama_write_error_line(out, problem);
        return;
    }
    if (spoken != &messages_protocol && spoken != &responses_protocol) {
        openai_write_error(out, problem, true);
        return;
    }
    buffer_add_string(out, "event: error\ndata: ");
    if (spoken == &messages_protocol)
        messages_write_error(out, problem, id);
    else
        write_response_error(out, problem);
    buffer_add_string(out, "\n\n");
}
