# The questions are model-written. They serve to compare two backends, not to rate a model.
task: facts_write
dataset_path: json
dataset_kwargs: {data_files: {test: benchmarks/facts/facts.jsonl}}
test_split: test
doc_to_text: "Question: {{question}}\nAnswer:"
output_type: generate_until
doc_to_target: "{{choices[answer]}}"
generation_kwargs: {until: ["\n", "."], max_gen_toks: 12, do_sample: false}
filter_list: [{name: strip, filter: [{function: remove_whitespace}, {function: take_first}]}]
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true, ignore_case: true}]
