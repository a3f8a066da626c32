// ECN marking at egress: RED, Symphony, and Symphony with its guard. It keeps the same state as the simulator's
// markers. Each register is visited once for a packet, and nothing is multiplied or divided.
//
// The program that includes this defines two macros. Both declare a register and an action, NAME_update(index, old),
// which gives the old value and runs the statements on `value`:
//     REGISTER(NAME, rows, statements)    a bit<32>
//     PAIR(NAME, rows, statements)        a pair_t

#define SLOTS 16
#define PORT_SLOTS (512 * SLOTS)

const bit<32> NO_STEP = 0x7FFFFFFF;

// The base-2 logarithm in 256ths, so that products become sums.
#define LOGARITHM(NAME, input) \
    bit<16> NAME = 0; \
    action set_##NAME(bit<16> value) { NAME = value; } \
    table NAME##_table { key = { input : lpm; } actions = { set_##NAME; } size = 1024; }

// `queue` is the depth that the packet leaves behind. `chance` and `queue_chance` are uniform and independent.
control Symphony(inout headers_t hdr, in bit<9> port, in bit<19> queue, in bit<32> now_ns,
                 in bit<24> chance, in bit<16> queue_chance) {
    // The job's constants
    bit<4>  slot = 0;
    bit<1>  guarded = 0;
    bit<16> log_k = 0;  // negated
    bit<32> gain_if_ahead = 0;  // 1 - tau, in 1024ths
    bit<32> gain_if_not = 0;  // -tau
    bit<32> window_mask = 0;
    bit<32> warmup = 0;
    bit<32> sample = 0;
    bit<32> max_boost = 0;
    bit<32> ageing_ns = 0;
    bit<32> lead = 0;
    bit<32> memory_ns = 0;
    bit<32> grace_packets = 0;

    // What is known of this packet
    bit<32> step = (bit<32>) hdr.udp.step;
    bit<32> psn = (bit<32>) hdr.bth.psn;
    bit<32> this_window = 0;
    bit<32> gain = 0;
    bit<17> red_chance = 0;
    bit<24> alpha = 0;
    bit<24> progress = 0;
    bool last = false;
    bool spared = false;
    bool aged = false;
    bool new_window = false;
    bool raises = false;
    bool lowers = false;

    // Each register's value before this packet
    bit<32> old_seen = 0;
    bit<32> old_window = 0;
    bit<32> old_step_min = 0;
    bit<32> old_total = 0;
    bit<32> old_balance = 0;
    bit<32> old_boost = 0;
    bit<32> old_psn_rec = 0;
    pair_t old_guard = { 0, 0 };

    REGISTER(seen, SLOTS, value = now_ns;)
    REGISTER(window, SLOTS, value = this_window;)
    REGISTER(step_min, SLOTS,
        if (last) { value = step + 1; } else if (aged) { value = 0; } else if (step < value) { value = step; })
    REGISTER(total, SLOTS, if (new_window) { value = 1; } else { value = value + 1; })
    // ahead - tau * total, so that the share ahead is judged by a sign
    REGISTER(balance, SLOTS, if (new_window) { value = gain; } else { value = value + gain; })
    // alpha - 1, so that a cleared register is a fresh record
    REGISTER(boost, SLOTS,
        if (aged) { value = 0; }
        else if (raises && value < max_boost) { value = value + 1; }
        else if (lowers && value > 0) { value = value - 1; })
    REGISTER(psn_rec, SLOTS,
        if (last || (new_window && step > old_step_min)) { value = 0; }
        else if (step < old_step_min || new_window || (step == old_step_min && psn > value)) { value = psn; })
    // The port's slowest step, and when it was last seen
    PAIR(guard, PORT_SLOTS,
        if (step <= value.first || now_ns - value.second > memory_ns) {
            value.first = last ? NO_STEP : step;
            value.second = now_ns;
        })

    action track(bit<4> job_slot, bit<1> job_guarded, bit<16> job_log_k, bit<32> job_gain_if_ahead,
                 bit<32> job_gain_if_not, bit<32> job_window_mask, bit<32> job_warmup, bit<32> job_sample,
                 bit<32> job_max_boost, bit<32> job_ageing_ns, bit<32> job_lead, bit<32> job_memory_ns,
                 bit<32> job_grace_packets) {
        slot = job_slot;
        guarded = job_guarded;
        log_k = job_log_k;
        gain_if_ahead = job_gain_if_ahead;
        gain_if_not = job_gain_if_not;
        window_mask = job_window_mask;
        warmup = job_warmup;
        sample = job_sample;
        max_boost = job_max_boost;
        ageing_ns = job_ageing_ns;
        lead = job_lead;
        memory_ns = job_memory_ns;
        grace_packets = job_grace_packets;
    }
    table jobs {
        key = { hdr.udp.tag : exact; hdr.udp.job : exact; }
        actions = { track; }
        size = SLOTS;
    }

    action set_red(bit<17> in_65536ths, bit<1> may_spare) {
        red_chance = in_65536ths;
        spared = may_spare == 1;
    }
    table red {
        key = { queue : range; }
        actions = { set_red; }
        size = 128;
    }

    // SEND and WRITE on a reliable connection
    action data(bit<1> ends_message) { last = ends_message == 1; }
    table opcodes {
        key = { hdr.bth.opcode : range; }
        actions = { data; }
        const entries = {
            0x00 .. 0x01 : data(0);
            0x02 .. 0x05 : data(1);
            0x06 .. 0x07 : data(0);
            0x08 .. 0x0B : data(1);
        }
    }

    LOGARITHM(log_chance, chance)
    LOGARITHM(log_progress, progress)
    LOGARITHM(log_alpha, alpha)
    LOGARITHM(log_psn, hdr.bth.psn)

    apply {
        if (!hdr.bth.isValid()) { return; }
        red.apply();
        bool for_queue = (bit<17>) queue_chance < red_chance;
        bool for_step = false;
        if (opcodes.apply().hit) {
            if (jobs.apply().hit) {
                bit<32> row = (bit<32>) slot;
                this_window = now_ns & window_mask;
                seen_update(row, old_seen);
                window_update(row, old_window);
                aged = now_ns - old_seen > ageing_ns;
                new_window = aged || old_window != this_window;

                step_min_update(row, old_step_min);
                if (aged) { old_step_min = 0; }
                gain = step > old_step_min ? gain_if_ahead : gain_if_not;
                total_update(row, old_total);
                balance_update(row, old_balance);
                bool judged = new_window && !aged && old_total > sample;
                raises = judged && old_balance[31:31] == 0;
                lowers = judged && old_balance[31:31] == 1;
                boost_update(row, old_boost);
                psn_rec_update(row, old_psn_rec);

                // A new window has no progress yet, so the old alpha and psn_rec are the current ones here.
                if (step > old_step_min && !last && !new_window && old_psn_rec > warmup && psn != 0) {
                    alpha = (bit<24>) old_boost + 1;
                    progress = (bit<24>) old_psn_rec;
                    log_chance_table.apply();
                    log_progress_table.apply();
                    log_alpha_table.apply();
                    log_psn_table.apply();
                    // chance / 2^24 < k * alpha * psn / psn_rec
                    for_step = log_chance + log_progress + log_k < log_alpha + log_psn + 24 * 256;
                }

                if (guarded == 1) {
                    guard_update((bit<32>) (port ++ slot), old_guard);
                    bool remembered = step > old_guard.first && now_ns - old_guard.second <= memory_ns;
                    if (!remembered || step - old_guard.first < lead || psn < grace_packets) {
                        for_step = false;
                        for_queue = for_queue && !spared;
                    }
                }
#ifdef REPLAY
                hdr.trace = { old_step_min, old_psn_rec, old_boost, old_total, old_balance, old_guard.first };
#endif
            }
        }
        if ((for_queue || for_step) && hdr.ipv4.ecn != 0) { hdr.ipv4.ecn = 3; }
    }
}
